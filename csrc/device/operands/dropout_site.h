#pragma once

#include <cstdint>

#include "core/random.h"
#include "device/call_reader.h"

namespace sennit::operands {

/// One place in a model that drops elements, by the attributes `rate` and `site`.
struct DropoutSite {
  DropoutSite(const CallReader& call, const Matrix<std::int32_t>& key_words)
      : step_key(key_words.data), site(call.attribute("site")) {
    const auto rate = call.attribute<double>("rate");
    call.require(rate >= 0 && rate < 1, "a rate in [0, 1)");
    call.require(rate == 0 || key_words, "a 'key' to drop with");
    threshold = random::drop_threshold(rate);
    gain = static_cast<float>(1 / (1 - rate));
  }

  SENNIT_PORTABLE bool drops() const { return threshold > 0; }

  /// Reads the step's key, so it is for the device, at run time.
  SENNIT_PORTABLE random::Key key() const {
    if (!drops()) return 0;
    const random::Key low = static_cast<std::uint32_t>(step_key[0]);
    const random::Key high = static_cast<std::uint32_t>(step_key[1]);
    return random::fold(high << 32 | low, site);
  }

  SENNIT_PORTABLE float factor(random::Key row_key, std::int64_t column) const {
    return random::mask_bits(row_key, static_cast<std::uint32_t>(column)) < threshold ? 0 : gain;
  }

  const std::int32_t* step_key;
  std::uint64_t site;
  std::uint32_t threshold;
  float gain;
};

}  // namespace sennit::operands
