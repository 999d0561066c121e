#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"

namespace sennit {

/// Version 2 may leave out a parameter's values. A step that has them all is written as version 1.
inline constexpr std::int64_t kFormatVersion = 2;

/// Some bytes of a file, and what they hash to.
struct FileExtent {
  std::int64_t offset = 0, bytes = 0;
  std::uint64_t checksum = 0;
};

/// One rank's file. Its table of checksums ends it.
struct ShardEntry {
  std::string file;
  FileExtent table;
};

struct AttachmentEntry {
  std::string file;
  FileExtent extent;
};

/// Consecutive entries of the index, all of one slot, whose boxes lie within `bounds`.
struct IndexPage {
  Box bounds;
  FileExtent extent;
};

using SlotPages = std::map<std::string, std::vector<IndexPage>, std::less<>>;
using ParameterPages = std::map<std::string, SlotPages, std::less<>>;

struct Manifest {
  RunRecord record;  ///< its attachments are in files of their own
  std::map<std::string, AttachmentEntry> attachments;
  std::vector<ShardEntry> shards;
  std::string index_file;
  ParameterPages pages;
};

std::string encode_manifest(const Manifest& manifest);

/// Throws Damage, or a plain Refusal for a newer format version. Either names `path`.
Manifest decode_manifest(std::string_view text, const std::string& path);

/// Whether `name` can be that of a file in a step's directory.
bool is_plain_name(std::string_view name);

}  // namespace sennit
