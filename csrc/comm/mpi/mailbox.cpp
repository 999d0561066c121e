#include "comm/mpi/mailbox.h"

#include <algorithm>
#include <utility>

namespace sennit {
namespace {

bool has_ended(MPI_Request& request) {
  int ended = 0;
  check_mpi(MPI_Test(&request, &ended, MPI_STATUS_IGNORE), "pass a note");
  return ended != 0;
}

}  // namespace

Mailbox::~Mailbox() {
  sending_.splice(sending_.end(), receiving_);
  if (sending_.empty()) return;
  // MPI may yet touch the letters in flight, so they are kept for good.
  static std::mutex mutex;
  // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): a few bytes, once
  static auto* const abandoned = new std::list<Letter>;
  const std::lock_guard lock(mutex);
  abandoned->splice(abandoned->end(), sending_);
}

void Mailbox::post(std::string text, int to) {
  unsent_.push_back({to, std::move(text)});
  if (const auto right = transport_.borrow()) advance_sends();
}

std::optional<Note> Mailbox::collect() {
  const auto right = transport_.borrow();
  if (!right) return std::nullopt;
  advance_sends();
  start_receives();
  // A note whose sender froze half way through holds up none but that sender's.
  for (auto letter = receiving_.begin(); letter != receiving_.end(); ++letter) {
    const auto same_sender = [&](const Letter& other) { return other.peer == letter->peer; };
    if (std::any_of(receiving_.begin(), letter, same_sender) || !has_ended(letter->request))
      continue;
    Note note{letter->peer, std::move(letter->text)};
    receiving_.erase(letter);
    return note;
  }
  return std::nullopt;
}

void Mailbox::advance_sends() {
  for (auto& [peer, text, request] : unsent_) {
    check_mpi(MPI_Isend(text.data(), static_cast<int>(text.size()), MPI_BYTE, peer, tag_,
                        transport_.comm(), &request),
              "post a note");
  }
  sending_.splice(sending_.end(), unsent_);
  sending_.remove_if([](Letter& letter) { return has_ended(letter.request); });
}

void Mailbox::start_receives() {
  while (true) {
    int found = 0, length = 0;
    MPI_Status status;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, tag_, transport_.comm(), &found, &status),
              "look for a note");
    if (found == 0) return;
    check_mpi(MPI_Get_count(&status, MPI_BYTE, &length), "size a note");
    receiving_.push_back({status.MPI_SOURCE, std::string(length, '\0')});
    auto& [peer, text, request] = receiving_.back();
    check_mpi(MPI_Irecv(text.data(), length, MPI_BYTE, peer, tag_, transport_.comm(), &request),
              "collect a note");
  }
}

}  // namespace sennit
