#include "runtime/training/references.h"

#include <algorithm>
#include <cstring>

#include "core/notice.h"
#include "runtime/training/outputs.h"

namespace sennit {
namespace {

constexpr std::string_view kPrefix = "reference-";

using Scores = References::mapped_type;

std::string attachment_of(const Source& source) {
  return fmt::format("{}{:016x}.f32", kPrefix, source.fingerprint());
}

std::vector<std::shared_ptr<const Source>> sources_of(const DataSets& data) {
  std::vector<std::shared_ptr<const Source>> sources;
  const auto add = [&](const Blend& blend) {
    for (const Ingredient& each : blend.ingredients()) sources.push_back(each.source);
  };
  if (data.training) add(data.training->blend());
  for (const ValidationSet& set : data.validation) add(set.blend);
  return sources;
}

Scores score(Engine& engine, BatchLoader& loader, const std::shared_ptr<const Source>& source) {
  const Layout& layout = engine.layout();
  const std::int64_t batch = layout.sequences() * layout.mesh.size(kDataAxes);
  const Blend in_order({{source, {0, source->samples()}, {}}}, std::nullopt);
  Scores scores;
  std::vector<float> is_answer(layout.seq_len);
  for (std::int64_t first = 0; first < source->samples(); first += batch) {
    const Range pairs{first, std::min(first + batch, source->samples())};
    loader.load(Purpose::score, in_order, {&pairs, 1}, layout.sequences());
    const std::vector<float> losses = run_for_output(engine, Purpose::score);
    for (std::int64_t pair = pairs.begin; pair < pairs.end; ++pair) {
      const float* own = &losses[(pair - first) * layout.seq_len];
      scores.emplace_back();
      for (const int side : {0, 1}) {
        source->read_column(kAnswerColumns[side], pair, is_answer);
        double sum = 0;  // as `document_sum` adds, so that the first margin is exactly 0
        for (int i = 0; i < layout.seq_len; ++i) sum -= is_answer[i] * own[i];
        scores.back()[side] = static_cast<float>(sum);
      }
    }
  }
  return scores;
}

}  // namespace

bool reads_references(const Config& config, const Model& model) {
  return config.data.format == DataFormat::preference &&
         std::ranges::any_of(model.named_columns, [](const BatchColumn& column) {
           return std::ranges::count(kReferenceColumns, column.name) > 0;
         });
}

void adopt_references(const Attachments& saved, DataSets& data, Attachments& kept) {
  bool has_any = false;
  for (const auto& [name, contents] : saved) {
    if (!name.starts_with(kPrefix)) continue;
    has_any = true;
    kept[name] = contents;
  }
  if (!has_any) return;
  for (const auto& source : sources_of(data)) {
    Scores scores(source->samples());
    const std::span<std::byte> bytes = std::as_writable_bytes(std::span(scores));
    const auto found = saved.find(attachment_of(*source));
    if (found == saved.end() || found->second.size() != bytes.size()) {
      refuse(
          "the run has not seen the pairs of {}, and its reference model, that of step 0, is gone; "
          "give the data that it began with, or start a new run from its weights, with "
          "checkpoint.load_only",
          source->path());
    }
    std::memcpy(bytes.data(), found->second.data(), bytes.size());
    (*data.references)[source->fingerprint()] = std::move(scores);
  }
}

void compute_references(Engine& engine, BatchLoader& loader, DataSets& data, Attachments& kept) {
  for (const auto& source : sources_of(data)) {
    if (data.references->contains(source->fingerprint())) continue;
    if (engine.world.rank() == 0) {
      notify("scoring the {} pairs of {} with the reference model", source->samples(),
             source->path());
    }
    const Scores& scores = (*data.references)[source->fingerprint()] =
        score(engine, loader, source);
    kept[attachment_of(*source)].assign(reinterpret_cast<const char*>(scores.data()),
                                        scores.size() * sizeof scores[0]);
  }
}

}  // namespace sennit
