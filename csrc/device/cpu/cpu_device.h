#pragma once

#include <memory>

#include "device/device.h"

namespace sennit::cpu {

struct Options {
  int threads = 0;      ///< 0 takes this rank's share of the affinity mask
  int local_ranks = 1;  ///< the ranks on this host, which share its memory and perhaps its cores
};

std::unique_ptr<Device> make_device(const Options& options);

}  // namespace sennit::cpu
