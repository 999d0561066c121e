#pragma once

#include <cstdint>
#include <optional>

#include "data/token_type.h"
#include "storage/file.h"

namespace sennit {

/// The tokens run from the end of the header to the end of the file.
struct TokenHeader {
  TokenType type;
  std::int64_t bytes = 0;
};

/// Of a file that has no index: a shard of llm.c or llmq, a NumPy array, or bare tokens of the type
/// `bare`. Refuses any other file, and one whose size is not what its header says.
TokenHeader read_token_header(const File& file, std::optional<TokenType> bare);

}  // namespace sennit
