#pragma once

#include <memory>

#include "device/device.h"

namespace sennit::cpu {

/// The streams and events of one device. A stream is a worker thread with a queue.
///
/// The first exception in any stream stays with all of them: they skip the rest of their work, and
/// whoever waits gets the exception. Streams and events may outlive this object.
class Streams {
 public:
  Streams();

  std::unique_ptr<Stream> make_stream() const;
  std::unique_ptr<Event> make_event() const;

  struct Shared;

 private:
  std::shared_ptr<Shared> shared_;
};

}  // namespace sennit::cpu
