#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "data/conversation_file.h"
#include "data/source.h"

namespace sennit {

/// The columns of a pair, for its chosen answer and for its rejected one. The first are 1 for the
/// answer's tokens. The second have, for every token, the reference's log-probability of the
/// answer.
inline constexpr std::array<std::string_view, 2> kAnswerColumns{"chosen", "rejected"};
inline constexpr std::array<std::string_view, 2> kReferenceColumns{"reference_chosen",
                                                                   "reference_rejected"};

/// Those log-probabilities, pair after pair, by the fingerprint of their source.
using References = std::map<std::uint64_t, std::vector<std::array<float, 2>>>;

/// Each sample is two documents: a prompt with its chosen answer, and with its rejected one.
/// `references` may be filled later, until a column of it is read.
std::shared_ptr<const Source> open_pairs(const std::string& path,
                                         std::shared_ptr<const ConversationFile> file, int seq_len,
                                         std::shared_ptr<const References> references);

}  // namespace sennit
