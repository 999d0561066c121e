// The input is an index for 12 tokens, or a token file with a header. Its samples are read whole.

#include <array>

#include "data/token_source.h"
#include "fuzz.h"

using namespace sennit;
using namespace sennit::testing;

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  constexpr int kSeqLen = 5, kVocabulary = 1000;
  static const std::string kData = file_with("pair.bin", std::string(24, '\1'));
  const std::string_view input = text_of(data, size);
  const bool is_index = input.substr(0, 8).find("IDX") != input.npos;
  const std::string path = file_with(is_index ? "pair.idx" : "alone.bin", input);
  try {
    const auto source = open_tokens(path, {kSeqLen, {}, Delimiters{1, 2}});
    for (std::int64_t i = 0; i < source->samples(); ++i) {
      std::array<std::int32_t, kSeqLen> tokens{}, targets{}, positions{};
      source->read(i, kVocabulary, {tokens, targets, positions});
      for (int at = 0; at < kSeqLen; ++at) {
        expect(targets[at] >= 0 && targets[at] < kVocabulary, "a target is in the vocabulary");
        expect(positions[at] >= 0 && positions[at] <= at, "a position is within its sample");
      }
    }
  } catch (const Refusal&) {
    return 0;
  }
  return 0;
}
