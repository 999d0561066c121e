#pragma once

#include <list>
#include <optional>
#include <string>

#include "comm/mpi/transport.h"
#include "comm/world.h"

namespace sennit {

/// `World::post` and `World::collect` on one tag, for one thread at a time.
class Mailbox {
 public:
  Mailbox(Transport& transport, int tag) : transport_(transport), tag_(tag) {}
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;
  ~Mailbox();

  void post(std::string text, int to);
  std::optional<Note> collect();

 private:
  struct Letter {
    int peer = 0;
    std::string text;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  void advance_sends();
  void start_receives();

  Transport& transport_;
  int tag_;
  std::list<Letter> unsent_, sending_, receiving_;
};

}  // namespace sennit
