#pragma once

#include <memory>
#include <string>

#include "comm/communicator.h"

namespace sennit::cuda {

/// As `Plugin::connect`.
std::unique_ptr<Communicator> connect_nccl(Device& device, Communicator& host, int self, int size);

std::string nccl_version();

}  // namespace sennit::cuda
