#pragma once

namespace sennit::cpu {

/// The fp32 FLOP/s of so many cores that do nothing but multiply and add. One is timed, for a
/// millisecond.
double measure_peak_flops(int threads);

}  // namespace sennit::cpu
