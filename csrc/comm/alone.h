#pragma once

#include <exception>

#include "comm/world.h"
#include "core/error.h"
#include "core/notice.h"

namespace sennit {

/// For a failure of this rank alone, which the others cannot be told of.
inline void end_job(World& world, const char* cause) {
  const int rank = world.rank();
  notify("rank {} (host {}) failed: {}", rank, world.host(rank), cause);
  world.abort(1);
}

/// Runs work that may fail on this rank alone, at a point where the others cannot be told. They
/// would wait for it, so among several ranks a failure ends the job, whatever the caller catches.
template <class Work>
void or_end_job(World& world, const Work& work) {
  try {
    work();
  } catch (const std::exception& failure) {
    if (world.size() == 1) throw;
    end_job(world, failure.what());
  }
}

}  // namespace sennit
