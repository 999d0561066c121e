#include "runtime/training/batches.h"

#include <algorithm>
#include <array>
#include <exception>

#include "core/zigzag.h"
#include "runtime/supervision/signals.h"

namespace sennit {

namespace {

std::int32_t derive(const DerivedColumn& derived, const Sample& sample, std::int64_t row,
                    std::int64_t i) {
  const std::int64_t length = std::ssize(sample.tokens), ahead = i + derived.distance;
  if (derived.kind == DerivedColumn::Kind::row) return static_cast<std::int32_t>(row * length + i);
  const bool is_within =
      ahead < length && sample.positions[ahead] == sample.positions[i] + derived.distance;
  if (derived.kind == DerivedColumn::Kind::tokens_ahead)
    return is_within ? sample.tokens[ahead] : 0;
  return is_within ? sample.targets[ahead] : kIgnored;
}

}  // namespace

BatchLoader::BatchLoader(Engine& engine, std::int64_t vocabulary, Counted counted)
    : engine_(engine),
      data_rank_(engine.layout().mesh.index(engine.world.rank(), kDataAxes)),
      context_rank_(engine.layout().mesh.index(engine.world.rank(), MeshAxis::context)),
      counts_(engine.layout().mesh.index(engine.world.rank(), kDenseAxes.without(kDataAxes)) == 0),
      vocabulary_(vocabulary),
      counted_(counted),
      whole_(std::size_t{3} * engine.layout().seq_len),
      whole_column_(engine.layout().seq_len) {}

template <class T, class ValueAt>
void BatchLoader::fill_own(std::span<T> column, std::int64_t row, const ValueAt& value_at) const {
  const Layout& layout = engine_.layout();
  const Zigzag zigzag{layout.mesh.size(MeshAxis::context), layout.seq_len};
  const std::span<T> own = column.subspan(row * layout.own_length(), layout.own_length());
  for (std::int64_t first = 0; first < std::ssize(own); first += zigzag.chunk()) {
    const std::int64_t place = zigzag.logical_row(context_rank_, first);
    for (std::int64_t i = 0; i < zigzag.chunk(); ++i) own[first + i] = value_at(place + i);
  }
}

template <class Fill, class WeightAt>
std::int64_t BatchLoader::fill_row(std::int64_t row, const Fill& fill, const WeightAt& weight_at) {
  const Batch batch = engine_.batch();
  const std::size_t length = whole_.size() / 3;
  const auto column = [&](std::size_t i) { return std::span(whole_).subspan(i * length, length); };
  const Sample whole{column(0), column(1), column(2)};
  fill(whole);
  fill_own(batch.tokens, row, [&](std::int64_t i) { return whole.tokens[i]; });
  fill_own(batch.targets, row, [&](std::int64_t i) { return whole.targets[i]; });
  fill_own(batch.positions, row, [&](std::int64_t i) { return whole.positions[i]; });
  for (const DerivedColumn& derived : engine_.model().derived_columns) {
    fill_own(engine_.column<std::int32_t>(derived.column), row,
             [&](std::int64_t i) { return derive(derived, whole, row, i); });
  }
  const std::int64_t tokens =
      std::ssize(whole.targets) - std::ranges::count(whole.targets, kIgnored);
  const bool by_sample = counted_ == Counted::samples && tokens > 0;
  const float share = by_sample ? 1.0F / static_cast<float>(tokens) : 1.0F;
  fill_own(batch.token_weights, row, [&](std::int64_t i) { return share * weight_at(i); });
  return by_sample ? 1 : tokens;
}

std::int64_t BatchLoader::read_row(Purpose purpose, std::int64_t row, const Source& source,
                                   std::int64_t index, float weight) {
  for (const BatchColumn& column : engine_.columns_read(purpose)) {
    if (!source.read_column(column.name, index, whole_column_)) {
      refuse("the model reads the column '{}', which {} does not have; give it to Trainer.step",
             column.name, source.path());
    }
    fill_own(engine_.column<float>(column), row, [&](std::int64_t i) { return whole_column_[i]; });
  }
  return fill_row(
      row, [&](const Sample& sample) { source.read(index, vocabulary_, sample); },
      [&](std::int64_t) { return weight; });
}

template <class Fill>
std::int64_t BatchLoader::fill_and_count(std::int64_t rows, const Fill& fill) {
  const Batch batch = engine_.batch();
  const std::span<std::int32_t> targets = batch.targets.first(rows * engine_.layout().own_length());
  std::int64_t own = 0;
  std::exception_ptr failure;
  try {
    own = fill();
  } catch (const Error&) {
    failure = std::current_exception();
  }
  // One message a step carries the count, and the news that a rank met bad data or a signal.
  std::array<std::int64_t, 3> sums = {counts_ ? own : 0, failure ? 1 : 0,
                                      StopSignals::pending() ? 1 : 0};
  auto& [count, failures, signals] = sums;
  engine_.world.sum(sums);
  stop_is_asked_ = signals > 0;
  if (failures > 0) {
    together(engine_.world, [&] {
      if (failure) std::rethrow_exception(failure);
    });
  }
  const float weight = 1.0F / static_cast<float>(std::max<std::int64_t>(count, 1));
  for (std::size_t i = 0; i < targets.size(); ++i) {
    batch.loss_weights[i] = targets[i] == kIgnored ? 0 : weight * batch.token_weights[i];
  }
  return count;
}

template <class Visit>
std::int64_t BatchLoader::for_each_row(const Blend& blend, std::span<const Range> draws,
                                       std::int64_t rows, const Visit& visit) const {
  std::int64_t first = -data_rank_ * rows;  // an ingredient's first row, from this rank's first
  for (std::size_t i = 0; i < draws.size(); first += draws[i++].size()) {
    const Range own = intersect(Range{first, first + draws[i].size()}, Range{0, rows});
    for (std::int64_t r = own.begin; r < own.end; ++r) {
      visit(r, blend.ingredients()[i].source, blend.sample_of(i, draws[i].begin + r - first));
    }
  }
  return std::clamp<std::int64_t>(first, 0, rows);
}

void BatchLoader::read_ahead(const Blend& blend, std::span<const Range> draws, std::int64_t rows) {
  if (!ahead_) ahead_.emplace(engine_.layout().seq_len, engine_.layout().sequences());
  ahead_->clear();
  for_each_row(blend, draws, rows,
               [&](std::int64_t /*row*/, const auto& source, std::int64_t index) {
                 ahead_->add(source, index);
               });
}

std::int64_t BatchLoader::load(Purpose purpose, const Blend& blend, std::span<const Range> draws,
                               std::int64_t rows) {
  return fill_and_count(rows, [&] {
    std::int64_t count = 0;
    const auto read = [&](std::int64_t row, const auto& source, std::int64_t index) {
      count += read_row(purpose, row, *source, index, 1);
    };
    // A spare row gets a real sample that weighs nothing. An empty one could make a loss 0 / 0.
    const Ingredient& any = blend.ingredients().front();
    for (std::int64_t row = for_each_row(blend, draws, rows, read); row < rows; ++row) {
      read_row(purpose, row, *any.source, any.samples.begin, 0);
    }
    return count;
  });
}

std::int64_t BatchLoader::load(Purpose purpose, const CallersBatch& given, std::int64_t rows) {
  const std::span<const std::int64_t> tokens = given.tokens, targets = given.targets;
  const int seq_len = engine_.layout().seq_len;
  const auto checked = [&](std::int64_t id, std::string_view what) {
    if (id < 0 || id >= vocabulary_) {
      refuse("the {} {} is outside the model's vocabulary of {}", what, id, vocabulary_);
    }
    return static_cast<std::int32_t>(id);
  };
  const auto copy_row = [&](std::int64_t row) {
    const std::int64_t first = row * seq_len;
    for (const BatchColumn& column : engine_.columns_read(purpose)) {
      const auto found = given.columns.find(column.name);
      if (found == given.columns.end()) {
        refuse("the model reads the column '{}', which the batch does not have", column.name);
      }
      fill_own(engine_.column<float>(column), row,
               [&](std::int64_t i) { return found->second[first + i]; });
    }
    const auto fill = [&](const Sample& sample) {
      for (int i = 0; i < seq_len; ++i) {
        const std::int64_t at = first + i;
        sample.tokens[i] = checked(tokens[at], "token");
        sample.targets[i] = targets[at] == kIgnored ? kIgnored : checked(targets[at], "target");
        const bool goes_on =
            i > 0 && (given.documents.empty() || given.documents[at] == given.documents[at - 1]);
        sample.positions[i] = goes_on ? sample.positions[i - 1] + 1 : given.first_position;
      }
    };
    return fill_row(row, fill, [&](std::int64_t i) {
      return given.weights.empty() ? 1.0F : given.weights[first + i];
    });
  };
  return fill_and_count(rows, [&] {
    if (std::ssize(tokens) != rows * seq_len || targets.size() != tokens.size()) {
      refuse(
          "tokens and targets have to be this data rank's share of the batch: {} sequences of {}",
          rows, seq_len);
    }
    std::int64_t count = 0;
    for (std::int64_t row = 0; row < rows; ++row) count += copy_row(row);
    return count;
  });
}

}  // namespace sennit
