#include "runtime/execution/matching.h"

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "comm/agreement.h"
#include "comm/exchange.h"
#include "core/random.h"

namespace sennit {
namespace {

/// One rank's transfers on one channel.
struct Traffic {
  std::int64_t transfers = 0;
  random::Key digest = 0;
  /// The digests of the messages that its exchanges send, less those that they receive. Over all
  /// ranks that comes to 0.
  random::Key balance = 0;

  void add_messages(const Instruction& exchange, int self) {
    std::map<std::pair<int, int>, random::Key> digests;  // by sender and receiver
    for (std::size_t i = 0; i < exchange.routes.size(); ++i) {
      const auto& [peer, parameter, first] = exchange.routes[i];
      const Operand& operand = exchange.operands[i];
      const bool sends = operand.access == Access::read;
      if (peer == self) continue;
      random::Key& pair = digests[sends ? std::pair(self, peer) : std::pair(peer, self)];
      for (const std::int64_t fact : {std::int64_t{parameter}, first, operand.view.bytes()}) {
        pair = random::fold(pair, fact);
      }
    }
    for (const auto& [ends, messages] : digests) {
      const random::Key term =
          random::fold(random::fold(messages + transfers, ends.first), ends.second);
      balance += ends.first == self ? term : 0 - term;
    }
  }

  void add(const Instruction& instruction, Transfer kind) {
    const View view = kind == Transfer::exchange ? View{} : instruction.operands[0].view;
    const Origin& origin = instruction.origin;
    kind = std::min(kind, traits_of(kind).far_end);  // so that both ends of a link agree
    for (const std::int64_t fact : std::initializer_list<std::int64_t>{
             static_cast<int>(kind), static_cast<int>(view.shape.dtype),
             view.shape.rows * view.stride, origin.block, origin.micro_batch,
             static_cast<int>(origin.phase), origin.group, instruction.serial}) {
      digest = random::fold(digest, fact);
    }
    ++transfers;
  }
};

/// For each channel: what tells it from others, its name, its number of ranks, and its traffic.
using Report = std::vector<std::tuple<random::Key, std::string, int, Traffic>>;

Report report_of(std::span<const Program> programs) {
  std::map<Channel, Traffic> channels;
  for (const Program& program : programs) {
    std::vector<Traffic*> of_stream;
    of_stream.reserve(program.streams.size());
    for (const Channel& channel : program.streams) of_stream.push_back(&channels[channel]);
    for (const Instruction& instruction : program.instructions) {
      const auto* kind = std::get_if<Transfer>(&instruction.action);
      if (kind == nullptr) continue;
      Traffic& traffic = *of_stream[instruction.stream];
      traffic.add(instruction, *kind);
      if (*kind != Transfer::exchange) continue;
      traffic.add_messages(instruction, program.streams[instruction.stream].index_of(program.rank));
    }
  }
  Report report;
  for (const auto& [channel, traffic] : channels) {
    if (channel.ranks.empty()) continue;
    random::Key id = random::fold(0, channel.name);
    for (const int rank : channel.ranks) id = random::fold(id, rank);
    report.emplace_back(id, channel.name, static_cast<int>(channel.ranks.size()), traffic);
  }
  return report;
}

void compare(const World& world, const std::vector<Report>& reports) {
  struct Heard {
    std::string name;
    int members = 0;
    std::map<std::string, std::vector<int>> ranks;  ///< by their traffic
    random::Key balance = 0;
  };
  std::map<random::Key, Heard> channels;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    for (const auto& [id, name, members, traffic] : reports[rank]) {
      Heard& heard = channels[id];
      heard.name = name;
      heard.members = members;
      heard.balance += traffic.balance;
      heard
          .ranks[fmt::format("{} transfers with the digest {:016x}", traffic.transfers,
                             traffic.digest)]
          .push_back(rank);
    }
  }
  for (const auto& [id, heard] : channels) {
    if (std::ssize(heard.ranks.begin()->second) == heard.members) {
      if (heard.balance == 0) continue;
      fail("internal error: on the channel '{}', the ranks do not receive what they are sent",
           heard.name);
    }
    std::string sides;
    for (const auto& [traffic, ranks] : heard.ranks) {
      sides += fmt::format("{}{} on {}", sides.empty() ? "" : ", but ", traffic,
                           name_ranks(world, ranks));
    }
    refuse(
        "the ranks disagree: the channel '{}' has {}{}; give all of them the same version of "
        "Sennit, the same schedule table and the same offload.host_memory",
        heard.name, sides, heard.ranks.size() == 1 ? ", but none on its other ranks" : "");
  }
}

}  // namespace

void require_matching_transfers(World& world, std::span<const Program> programs) {
  if (world.size() == 1) return;
  const std::vector<Report> reports = gather_values(world, report_of(programs));
  together(world, [&] { compare(world, reports); });
}

}  // namespace sennit
