#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "data/source.h"

namespace sennit {

/// Tokenized conversations, end to end.
struct Conversations {
  std::vector<std::int32_t> tokens;
  std::vector<std::uint8_t> is_answer;  ///< for each token: whether predicting it counts
  std::vector<std::int64_t> ends;       ///< of each conversation, which has 2 to seq_len + 1 tokens
  std::string description;              ///< for people
};

/// Packs whole conversations into samples, in nearly their own order. With `restart_positions`,
/// each conversation begins at position 0.
std::shared_ptr<const Source> pack_conversations(const std::string& path,
                                                 std::shared_ptr<const Conversations> conversations,
                                                 int seq_len, bool restart_positions);

}  // namespace sennit
