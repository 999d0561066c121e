#include "data/samples.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <vector>

#include "catch.h"
#include "core/arithmetic.h"
#include "data/shuffle.h"
#include "storage/scratch.h"

namespace sennit::testing {
namespace {

using Tokens = std::vector<std::int32_t>;
using Order = std::vector<std::int64_t>;

constexpr std::uint8_t kUint16 = 8;

std::string index_of(const std::vector<std::int32_t>& lengths, std::uint8_t code = kUint16,
                     std::int64_t width = 2) {
  const std::int64_t count = std::ssize(lengths);
  std::string index = std::string("MMIDIDX\0\0", 9) + raw<std::uint64_t>(1) + raw(code);
  index += raw(count) + raw(count + 1);
  for (const std::int32_t length : lengths) index += raw(length);
  std::int64_t offset = 0;
  for (const std::int32_t length : lengths) {
    index += raw(offset);
    offset += length * width;
  }
  for (std::int64_t boundary = 0; boundary <= count; ++boundary) index += raw(boundary);
  return index;
}

/// The tokens 0, 1, 2 and so on.
std::string counting(std::int64_t count, std::int64_t width = 2) {
  std::string data;
  for (std::int64_t token = 0; token < count; ++token) data += raw(token).substr(0, width);
  return data;
}

std::string put_pair(const std::string& prefix, const std::string& index, const std::string& data) {
  put(prefix + ".idx", index);
  put(prefix + ".bin", data);
  return prefix;
}

Tokens sample(const Samples& samples, std::int64_t position, int seq_len,
              std::int64_t vocabulary = 1000) {
  Tokens tokens(seq_len + 1);
  samples.read(position, vocabulary, tokens);
  return tokens;
}

TEST_CASE("unshuffled samples run across documents, share their ends, and wrap") {
  const auto [code, width] =
      GENERATE(table<std::uint8_t, int>({{1, 1}, {2, 1}, {3, 2}, {4, 4}, {5, 8}, {8, 2}}));
  const Scratch scratch;
  const Samples samples(
      put_pair(scratch / "d", index_of({4, 2, 0, 6}, code, width), counting(12, width)), 3, {});
  CHECK(samples.per_epoch() == 3);
  CHECK(sample(samples, 0, 3) == Tokens{0, 1, 2, 3});
  CHECK(sample(samples, 1, 3) == Tokens{3, 4, 5, 6});
  CHECK(sample(samples, 2, 3) == Tokens{6, 7, 8, 9});
  CHECK(sample(samples, 3, 3) == Tokens{0, 1, 2, 3});
  CHECK(sample(samples, 3'000'000'000'001, 3) == Tokens{3, 4, 5, 6});
}

TEST_CASE("data is named by its prefix or by either file") {
  const Scratch scratch;
  put_pair(scratch / "d", index_of({7}), counting(7));
  put_pair(scratch / "odd.bin", index_of({9}) + "m", counting(9));  // with a multimodal mode
  for (const char* name : {"d", "d.bin", "d.idx"}) {
    CHECK(Samples(scratch / name, 1, {}).per_epoch() == 6);
  }
  CHECK(Samples(scratch / "odd.bin", 1, {}).per_epoch() == 8);
}

TEST_CASE("a shuffle is a bijection at every size") {
  for (const std::int64_t size : {1, 2, 3, 17, 255, 256, 257, 1024, 1025, 5000}) {
    Order images(size), all(size);
    std::iota(all.begin(), all.end(), 0);
    for (const std::int64_t i : all) images[i] = shuffled(size, size, i);
    std::sort(images.begin(), images.end());
    CHECK(images == all);
  }
}

TEST_CASE("over many keys, a shuffle sends a position everywhere alike") {
  constexpr int kSize = 20, kKeys = 20000;
  std::vector<int> counts(kSize);
  for (int key = 0; key < kKeys; ++key) ++counts[shuffled(random::fold(1, key), kSize, 0)];
  double chi_square = 0;
  for (const int count : counts) chi_square += (count - 1000.0) * (count - 1000.0) / 1000;
  CHECK(chi_square < 43.8);  // the 99.9th percentile, for 19 degrees of freedom
}

TEST_CASE("each epoch and each seed has its own order of all the samples") {
  const Scratch scratch;
  put_pair(scratch / "d", index_of({101}), counting(101));
  std::set<Order> orders;
  for (const std::uint64_t seed : {1, 2}) {
    const Samples samples(scratch / "d", 2, seed);
    for (int epoch = 0; epoch < 3; ++epoch) {
      Order order;
      for (int i = 0; i < 50; ++i) order.push_back(sample(samples, 50 * epoch + i, 2).front());
      CHECK(std::set(order.begin(), order.end()).size() == 50);
      orders.insert(order);
    }
  }
  CHECK(orders.size() == 6);
}

TEST_CASE("the order and the fingerprint, on which old checkpoints depend, never change") {
  const Scratch scratch;
  const Samples samples(put_pair(scratch / "d", index_of({400, 600}), counting(1000)), 1, 1);
  Order order;
  for (const int position : {0, 1, 2, 998, 999, 1000}) {
    order.push_back(sample(samples, position, 1).front());
  }
  CHECK(order == Order{506, 964, 685, 936, 250, 307});
  CHECK(shuffled(7, 1'000'000'000'000, 123'456'789'012) == 863'596'412'004);
  CHECK(samples.fingerprint() == 0x138fbe669e7b8272U);
}

TEST_CASE("copies share a fingerprint, and other data does not") {
  const Scratch scratch;
  const auto fingerprint = [&](const char* name, const std::string& data) {
    return Samples(put_pair(scratch / name, index_of({500}), data), 4, {}).fingerprint();
  };
  CHECK(fingerprint("a", counting(500)) == fingerprint("b", counting(500)));
  CHECK(fingerprint("a", counting(500)) != fingerprint("c", counting(499) + "xx"));
}

TEST_CASE("a document past 4 GiB is read from a sparse file") {
  const Scratch scratch;
  put(scratch / "d.idx", index_of({kGiB, kGiB, kGiB, 5}));
  File::create(scratch / "d.bin").write(6 * kGiB, bytes_of(counting(5)));
  const Samples samples(scratch / "d", 4, {});
  CHECK(sample(samples, samples.per_epoch() - 1, 4) == Tokens{0, 1, 2, 3, 4});
}

TEST_CASE("a token outside the vocabulary is refused by position") {
  const Scratch scratch;
  const std::int64_t token = GENERATE(as<std::int64_t>{}, -1, 10, 4 * kGiB + 1);
  put_pair(scratch / "d", index_of({3}, 5, 8), counting(2, 8) + raw(token));
  const Samples samples(scratch / "d", 1, {});
  CHECK_THAT(message_of([&] { sample(samples, 1, 1, 10); }),
             mentions(fmt::format("token 2 of {} is {},", scratch / "d.bin", token)));
}

TEST_CASE("unusable data is refused by file and cause") {
  const Scratch scratch;
  const std::string index = index_of({4, 2, 6}), data = counting(12);
  const auto refusal = [&](const std::string& bad_index, const std::string& bad_data) {
    std::string message =
        message_of([&] { Samples(put_pair(scratch / "d", bad_index, bad_data), 3, {}); });
    CHECK_THAT(message, mentions(scratch / "d."));
    return message;
  };
  const auto with = [&](std::size_t at, const std::string& bytes) {
    return refusal(std::string(index).replace(at, bytes.size(), bytes), data);
  };
  CHECK_THAT(message_of([&] { Samples(scratch / "d", 3, {}); }), mentions("d.idx: No such file"));
  put(scratch / "d.idx", index);
  CHECK_THAT(message_of([&] { Samples(scratch / "d", 3, {}); }), mentions("d.bin: No such file"));

  CHECK_THAT(with(0, "X"), mentions("magic"));
  CHECK_THAT(with(0, "TNTIDX"), mentions("\"cached\" format"));
  CHECK_THAT(with(9, "\2"), mentions("version 2"));
  CHECK_THAT(with(17, "\6"), mentions("floating-point dtype code 6"));
  CHECK_THAT(with(17, "\7"), mentions("floating-point dtype code 7"));
  CHECK_THAT(with(17, "\11"), mentions("unknown dtype code 9"));
  CHECK_THAT(with(18, raw(std::int64_t{1} << 62)), mentions("truncated"));
  CHECK_THAT(with(34, "\3"), mentions("sequence 0 that disagrees"));
  CHECK_THAT(with(38, raw(-2)), mentions("impossible length or offset for sequence 1"));
  CHECK_THAT(with(46, "\2"), mentions("does not start"));
  CHECK_THAT(with(index.size() - 8, "\2"), mentions("document boundaries"));
  CHECK_THAT(refusal(index + "x", data), mentions("accounts for"));
  for (std::size_t size = 0; size < index.size(); ++size) {
    CHECK_THAT(refusal(index.substr(0, size), data), mentions("truncated"));
  }
  CHECK_THAT(refusal(index, counting(11)), mentions("d.bin is truncated, with 22"));
  CHECK_THAT(refusal(index, counting(13)), mentions("describes 24 bytes"));
  CHECK_THAT(refusal(index_of({}), ""), mentions("no tokens"));
  CHECK_THAT(refusal(index_of({0}), ""), mentions("no tokens"));
  CHECK_THAT(refusal(index_of({3}), counting(3)), mentions("lower data.seq_len"));
}

TEST_CASE("a mutated index is refused, or gives the same tokens") {
  const Scratch scratch;
  put(scratch / "d.bin", counting(12));
  int accepted = 0;
  for (int seed = 0; seed < 4000; ++seed) {
    CAPTURE(seed);
    put(scratch / "d.idx", mutated(index_of({4, 2, 1, 5}), seed));
    try {
      const Samples samples(scratch / "d", 3, {});
      REQUIRE(sample(samples, 2, 3) == Tokens{6, 7, 8, 9});
      ++accepted;
    } catch (const Refusal& refusal) {
      REQUIRE_THAT(refusal.what(), mentions(scratch / "d.idx"));
    }
  }
  CHECK(accepted > 100);
}

}  // namespace
}  // namespace sennit::testing
