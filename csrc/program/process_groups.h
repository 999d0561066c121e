#pragma once

#include <cstdint>
#include <map>
#include <set>

#include "program/compiler.h"

namespace sennit {

/// What NCCL has to prepare for a channel.
struct Connection {
  /// Of the fp32 scratch in which its bf16 sums are widened, or 0 if they are not.
  std::int64_t widening_bytes = 0;
  bool all_pairs = false;    ///< for an all-to-all, or for shifts
  std::set<int> peers = {};  ///< of exchanges, as indices into the group, with the rank's own
  bool shifts = false;       ///< the pieces of tensor collectives, which go by all of its CTAs

  friend bool operator==(const Connection&, const Connection&) = default;
};

/// The channels on which a rank has peers, in an order that all ranks share.
using ProcessGroups = std::map<Channel, Connection>;

/// Adds those of one of the compiler's programs, which may be an outline.
void add_process_groups(const Compiler& compiler, const Program& program, ProcessGroups& groups);

/// A bound on the device memory that connecting them by NCCL takes, the scratch included.
std::int64_t nccl_bytes(const ProcessGroups& groups);

}  // namespace sennit
