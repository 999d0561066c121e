// A config that loads is written as text that loads to the same.

#include "config/load.h"
#include "fuzz.h"

using namespace sennit;
using namespace sennit::testing;

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  Config config;
  try {
    config = load_config(file_with("run.yaml", text_of(data, size)), {});
  } catch (const Refusal&) {
    return 0;
  }
  const Config again = load_config(file_with("run.yaml", to_yaml(config)), {});
  expect(to_json(again) == to_json(config), "a resolved config loads back");
  return 0;
}
