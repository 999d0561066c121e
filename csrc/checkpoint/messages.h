#pragma once

#include <exception>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "comm/world.h"

// What saving and resuming pass between ranks: lists of texts, and whole files.
namespace sennit {

/// Texts of any bytes, as one.
std::string pack_texts(std::span<const std::string> texts);
std::vector<std::string> unpack_texts(std::string_view packed);

/// Every rank's text, on every rank.
std::vector<std::string> tell_all(World& world, const std::string& text);

struct Delivery {
  int from = 0, to = 0;
  std::string name;
};

/// Does this rank's part in copying files from the senders' `source` directories to the receivers'
/// `target`, and syncs them. All ranks have the same list, and go through it in order, so none
/// waits in a circle. For the same reason a rank carries on after a failure, which it returns.
std::exception_ptr deliver(World& world, std::span<const Delivery> deliveries,
                           const std::string& source, const std::string& target);

}  // namespace sennit
