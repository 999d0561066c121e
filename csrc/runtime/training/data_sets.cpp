#include "runtime/training/data_sets.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "comm/agreement.h"
#include "comm/exchange.h"
#include "comm/trees.h"
#include "core/random.h"

namespace sennit {
namespace {

/// Validation has one order for every run, and a few batches of it are a fair sample of the whole.
constexpr std::uint64_t kValidationSeed = 0;

/// Of token sources, by their paths.
using Surveys = std::map<std::string, std::string>;

std::shared_ptr<const Source> open_source(const std::string& path, const DataConfig& data,
                                          const Tokenized& tokenized, Surveys& surveys,
                                          const DataSets& sets) {
  if (data.format != DataFormat::tokens) {
    const auto found = tokenized.conversations.find(path);
    expect(found != tokenized.conversations.end(), "the driver has tokenized the conversations");
    if (data.format == DataFormat::preference) {
      return open_pairs(path, found->second, data.seq_len, sets.references);
    }
    return open_conversations(path, found->second, data.seq_len, data.masks_documents());
  }
  TokenSettings settings{data.seq_len};
  if (data.dtype) {
    settings.bare = *data.dtype == BareType::uint16 ? TokenType::u16 : TokenType::u32;
  }
  if (data.masks_documents()) settings.documents = tokenized.delimiters;
  std::string& survey = surveys[path];
  const std::shared_ptr<const TokenSource> source = open_tokens(path, settings, survey);
  survey = source->survey();
  return source;
}

std::vector<Ingredient> open_ingredients(const std::vector<SourceConfig>& sources,
                                         const DataConfig& data, const Tokenized& tokenized,
                                         Surveys& surveys, const DataSets& sets) {
  std::vector<Ingredient> ingredients;
  std::map<std::uint64_t, std::string> seen;
  for (const auto& [path, weight] : sources) {
    const std::shared_ptr<const Source> source = open_source(path, data, tokenized, surveys, sets);
    if (const auto [twin, is_new] = seen.emplace(source->fingerprint(), path); !is_new) {
      refuse("{} and {} are the same data; list it once, with a higher weight", twin->second, path);
    }
    ingredients.push_back({source, {0, source->samples()}, weight});
  }
  return ingredients;
}

/// Takes the last samples of each ingredient away.
std::vector<Ingredient> hold_out(std::vector<Ingredient>& training, double fraction) {
  std::vector<Ingredient> held;
  for (Ingredient& each : training) {
    const std::int64_t all = each.samples.end;
    each.samples.end -=
        std::max<std::int64_t>(std::llround(fraction * static_cast<double>(all)), 1);
    if (each.samples.empty()) {
      refuse("data.validation is {}, which leaves none of the {} samples of {} to train on",
             fraction, all, each.source->path());
    }
    held.push_back({each.source, {each.samples.end, all}, each.weight});
  }
  return held;
}

DataSets open_all(const Config& config, const Tokenized& tokenized, bool for_training,
                  Surveys& surveys) {
  const DataConfig& data = config.data;
  const ValidationConfig validation = data.validation.value_or(ValidationConfig{});
  DataSets sets;
  for (const auto& [name, sources] : validation.sets) {
    sets.validation.push_back(
        {name, Blend(open_ingredients(sources, data, tokenized, surveys, sets), kValidationSeed)});
  }
  if (!data.train || (!for_training && validation.fraction == 0)) return sets;
  std::vector<Ingredient> training = open_ingredients(*data.train, data, tokenized, surveys, sets);
  if (validation.fraction > 0) {
    sets.validation.push_back(
        {"", Blend(hold_out(training, validation.fraction), kValidationSeed)});
  }
  if (!for_training) return sets;
  const random::Key order = random::fold(config.run.seed, "samples");
  sets.training.emplace(
      Blend(std::move(training), data.shuffle ? std::optional(order) : std::nullopt), data.seq_len);
  return sets;
}

/// Ranks may read copies on their own disks, which have to be alike.
void require_same_data(World& world, const DataSets& sets) {
  std::vector<Fact> facts;
  const auto add = [&](std::string_view key, const Blend& blend) {
    for (std::size_t i = 0; i < blend.ingredients().size(); ++i) {
      const Source& source = *blend.ingredients()[i].source;
      facts.push_back(
          {blend.ingredients().size() > 1 ? fmt::format("{}[{}]", key, i) : std::string(key),
           fmt::format("{} samples with the fingerprint {:016x}", source.samples(),
                       source.fingerprint())});
    }
  };
  if (sets.training) add("data.train", sets.training->blend());
  for (const auto& [name, blend] : sets.validation) {
    add(name.empty() ? "data.validation" : "data.validation." + name, blend);
  }
  require_agreement(world, facts, "they find different files there, so copy the data again");
}

}  // namespace

TrainingData::TrainingData(Blend blend, int seq_len)
    : blend_(std::move(blend)), seq_len_(seq_len), ahead_(blend_.ingredients().size()) {}

std::vector<SourcePosition> TrainingData::resume(const std::vector<SourcePosition>& saved) const {
  std::vector<SourcePosition> progress, others = saved;
  for (const Ingredient& each : blend_.ingredients()) {
    SourcePosition position{each.source->path(), each.source->fingerprint(), seq_len_};
    const auto same = std::find_if(others.begin(), others.end(), [&](const SourcePosition& old) {
      return old.fingerprint == position.fingerprint && old.seq_len == seq_len_;
    });
    if (same != others.end()) {
      position.samples = same->samples;
      others.erase(same);
    }
    progress.push_back(std::move(position));
  }
  progress.insert(progress.end(), others.begin(), others.end());
  return progress;
}

std::span<const Range> TrainingData::next(std::span<const SourcePosition> progress,
                                          std::int64_t samples) {
  // The blend says how many each source gives. Which ones depends on all that it has given before.
  const std::int64_t first = consumed(progress);
  const std::span<Range> draws = blend_.divide({first, first + samples});
  for (std::size_t i = 0; i < draws.size(); ++i) {
    draws[i] = {progress[i].samples, progress[i].samples + draws[i].size()};
  }
  return draws;
}

std::span<const Range> TrainingData::after_next(std::span<const SourcePosition> progress,
                                                std::int64_t samples, std::int64_t gap) {
  std::ranges::copy(next(progress, 2 * samples + gap), ahead_.begin());
  const std::span<const Range> draws = next(progress, samples + gap);
  for (std::size_t i = 0; i < draws.size(); ++i) ahead_[i].begin = draws[i].end;
  return ahead_;
}

std::span<const Range> TrainingData::advance(std::span<SourcePosition> progress,
                                             std::int64_t samples) {
  const std::span<const Range> draws = next(progress, samples);
  for (std::size_t i = 0; i < draws.size(); ++i) progress[i].samples = draws[i].end;
  return draws;
}

double TrainingData::epochs(std::span<const SourcePosition> progress) const {
  return static_cast<double>(consumed(progress.first(blend_.ingredients().size()))) /
         static_cast<double>(blend_.per_epoch());
}

std::vector<std::string> TrainingData::describe(std::span<const SourcePosition> progress,
                                                std::int64_t samples) {
  const std::span<const Range> draws = next(progress, samples);
  std::vector<std::string> lines;
  for (std::size_t i = 0; i < draws.size(); ++i) {
    const Ingredient& each = blend_.ingredients()[i];
    std::string line = fmt::format("{} ({}): {} samples", each.source->path(),
                                   each.source->describe(), each.samples.size());
    if (draws.size() > 1) line += fmt::format(", {:.3g}% of the blend", 100 * blend_.share(i));
    if (draws[i].begin > 0) line += fmt::format(", {} consumed", draws[i].begin);
    if (draws[i].begin == 0 && consumed(progress) > 0) line += ", read from its start";
    const double epochs =
        static_cast<double>(draws[i].end) / static_cast<double>(each.samples.size());
    lines.push_back(line + fmt::format(", {:.3g} epochs by the last step", epochs));
  }
  return lines;
}

std::int64_t consumed(std::span<const SourcePosition> progress) {
  std::int64_t samples = 0;
  for (const SourcePosition& source : progress) samples += source.samples;
  return samples;
}

DataSets open_data_sets(World& world, const Config& config, const Tokenized& tokenized,
                        bool for_training) {
  DataSets sets;
  Surveys surveys;
  using Told = std::vector<std::pair<std::string, std::string>>;
  const auto told = unpack_value<Told>(on_first_rank(world, [&] {
    sets = open_all(config, tokenized, for_training, surveys);
    return pack_value(Told(surveys.begin(), surveys.end()));
  }));
  together(world, [&] {
    if (world.rank() == 0) return;
    surveys.insert(told.begin(), told.end());
    sets = open_all(config, tokenized, for_training, surveys);
  });
  require_same_data(world, sets);
  return sets;
}

}  // namespace sennit
