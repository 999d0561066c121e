// A manifest that decodes is encoded as text that decodes to the same.

#include "checkpoint/manifest.h"

#include "fuzz.h"
#include "storage/checksum.h"

using namespace sennit;
using namespace sennit::testing;

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  // The input is what follows the checksum, which would otherwise stop it at the door.
  const std::string_view rest = text_of(data, size);
  const std::string text =
      fmt::format(R"({{"checksum":"{:016x}",{})", checksum(bytes_of(rest)), rest);
  Manifest manifest;
  try {
    manifest = decode_manifest(text, "manifest.json");
  } catch (const Refusal&) {
    return 0;
  }
  const std::string encoded = encode_manifest(manifest);
  expect(encode_manifest(decode_manifest(encoded, "again")) == encoded, "a manifest reads back");
  return 0;
}
