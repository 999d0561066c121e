#include "runtime/evaluation.h"

#include <algorithm>

namespace sennit {

Samples validation_samples(const DataConfig& data) {
  if (!data.validation) refuse("there is nothing to evaluate on; set data.validation");
  return {*data.validation, data.seq_len, 0};
}

Evaluation evaluate(Engine& engine, BatchLoader& loader, const Samples& samples, int batches) {
  const Layout& layout = engine.layout();
  const std::int64_t batch = layout.tokens() / layout.seq_len * layout.mesh.data;
  const std::int64_t end = std::min(samples.per_epoch(), batches * batch);
  Evaluation result;
  for (std::int64_t first = 0; first < end; first += batch) {
    result.tokens += loader.load(samples, {first, end});
    result.loss += engine.run(Purpose::evaluate).loss;
  }
  result.loss /= static_cast<double>(result.tokens);
  return result;
}

std::vector<float> next_logits(Engine& engine, std::span<const std::int64_t> prefix) {
  const auto length = static_cast<std::size_t>(engine.layout().tokens());
  expect(!prefix.empty() && prefix.size() <= length, "the prefix fits the program");
  // Attention is causal, so what follows the prefix does not matter.
  std::vector<std::int64_t> tokens(prefix.begin(), prefix.end());
  tokens.resize(length);
  BatchLoader(engine).load(tokens, std::vector<std::int64_t>(length, kIgnored));
  engine.run(Purpose::sample);

  const View& view = engine.compiler().blocks.back()->outputs[0];
  expect(view.shape.dtype == DType::f32, "sampling is in fp32");
  std::vector<float> logits(view.shape.cols);
  const std::int64_t row = (std::ssize(prefix) - 1) * view.stride * size_of(DType::f32);
  engine.read(engine.state().logits, row, std::as_writable_bytes(std::span(logits)));
  return logits;
}

}  // namespace sennit
