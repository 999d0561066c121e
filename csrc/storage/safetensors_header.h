#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/box.h"
#include "storage/file.h"

namespace sennit {

using Metadata = std::map<std::string, std::string>;

struct StoredTensor {
  std::string name;
  std::string dtype;  ///< as the format spells it, such as "BF16"
  std::vector<std::int64_t> shape;
  Range bytes;  ///< from the start of the file
};

struct SafetensorsHeader {
  std::map<std::string, StoredTensor> tensors;
  Metadata metadata;
};

/// Refuses a header that is malformed, or whose tensors do not tile the rest of the file.
SafetensorsHeader read_safetensors_header(const File& file);

/// Lays `tensors` end to end, setting their `bytes`, and returns all that goes before the first.
std::string lay_out_safetensors(std::span<StoredTensor> tensors, const Metadata& metadata);

}  // namespace sennit
