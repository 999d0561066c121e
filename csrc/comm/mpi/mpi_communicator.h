#pragma once

#include <memory>

#include "comm/communicator.h"
#include "comm/mpi/team.h"

namespace sennit {

/// Its transfers are host operations, which block their stream until `team` has done them.
std::unique_ptr<Communicator> make_mpi_communicator(Team team);

}  // namespace sennit
