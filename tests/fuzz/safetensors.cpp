// Every tensor of a file that opens lies within it, and is read or refused.

#include "storage/safetensors.h"

#include <vector>

#include "fuzz.h"
#include "storage/boxes.h"

using namespace sennit;
using namespace sennit::testing;

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  // Half of the inputs are given a header length that fits, which mutations would seldom find.
  std::string contents(text_of(data, size));
  if (const std::size_t end = contents.rfind('}');
      size % 2 == 0 && end != contents.npos && end >= 8) {
    contents.replace(0, 8, raw<std::uint64_t>(end - 7));
  }
  try {
    const SafetensorsFile file(file_with("model.safetensors", contents));
    for (const auto& [name, tensor] : file.tensors()) {
      expect(tensor.bytes.begin >= 8 && tensor.bytes.end <= std::ssize(contents), "it is inside");
      if (tensor.shape.empty() || tensor.shape.size() > 2) continue;
      const Box box = intersect(whole_box(tensor.shape), {{0, 64}, {0, 64}});
      std::vector<float> values(box.size());
      file.read(name, box, values);
    }
  } catch (const Refusal&) {
    return 0;
  }
  return 0;
}
