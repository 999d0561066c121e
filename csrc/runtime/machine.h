#pragma once

#include <array>
#include <map>
#include <memory>
#include <span>

#include "program/program.h"
#include "runtime/backend.h"

namespace sennit {

/// What a rank's programs run on: an arena for each tier, and a stream for each channel.
class Machine {
 public:
  struct Lane {
    std::unique_ptr<Communicator> communicator;
    std::unique_ptr<Stream> stream;
  };

  /// Called by every rank. Refuses programs that do not fit.
  Machine(World& world, Backend& backend, std::span<const Program> programs);

  Device& device() const { return device_; }
  const Lane& lane(const Channel& channel) const { return lanes_.at(channel); }
  Stream& compute() const { return *compute_; }

  std::byte* address(const Buffer& buffer) const {
    return arenas_[static_cast<int>(buffer.tier)].get() + buffer.offset;
  }

  /// Both block, and are for when no program is running.
  void upload(const Buffer& to, std::int64_t offset, std::span<const std::byte> bytes) const;
  void download(const Buffer& from, std::int64_t offset, std::span<std::byte> bytes) const;

 private:
  Device& device_;
  std::array<Memory, 2> arenas_;
  std::map<Channel, Lane> lanes_;
  Stream* compute_ = nullptr;
};

}  // namespace sennit
