#include <algorithm>
#include <map>
#include <tuple>

#include "program/verifier/checks.h"
#include "program/verifier/verifier.h"

namespace sennit {
namespace {

/// One rank's transfers on a channel.
struct Party {
  const Program* program = nullptr;
  std::vector<int> transfers;

  std::string describe(std::size_t position) const {
    if (position >= transfers.size()) return fmt::format("nothing on rank {}", program->rank);
    const Instruction& transfer = program->instructions[transfers[position]];
    if (is(transfer, Transfer::exchange)) {
      return fmt::format("{} on rank {}", program->describe(transfers[position]), program->rank);
    }
    const View& view = transfer.operands[0].view;
    return fmt::format("{} of {} {} on rank {}", program->describe(transfers[position]),
                       view.shape.rows * view.stride, name_of(view.shape.dtype), program->rank);
  }
};

bool match(const Instruction& a, const Instruction& b) {
  const Transfer kind = std::get<Transfer>(a.action), other = std::get<Transfer>(b.action);
  if (a.serial != b.serial) return false;
  if (kind == Transfer::exchange || other == Transfer::exchange) {
    return kind == other && a.origin.same_routine(b.origin);
  }
  const auto facts = [](const Instruction& transfer) {
    const Origin& origin = transfer.origin;
    const View& view = transfer.operands[0].view;
    return std::tie(view.shape, view.stride, origin.block, origin.micro_batch, origin.phase,
                    origin.group);
  };
  return traits_of(kind).far_end == other && facts(a) == facts(b);
}

/// In order, what an exchange sends to or receives from one member: parameter, first and count.
using Messages = std::vector<std::tuple<int, std::int64_t, std::int64_t>>;

Messages messages_of(const Instruction& exchange, Access access, int peer) {
  Messages messages;
  for (std::size_t i = 0; i < exchange.routes.size(); ++i) {
    const Route& route = exchange.routes[i];
    if (route.peer != peer || exchange.operands[i].access != access) continue;
    messages.emplace_back(route.parameter, route.first, exchange.operands[i].view.shape.size());
  }
  return messages;
}

/// The two may be one.
void check_messages(const Party& sender, const Party& receiver) {
  for (std::size_t position = 0; position < sender.transfers.size(); ++position) {
    const Instruction& sent = sender.program->instructions[sender.transfers[position]];
    if (!is(sent, Transfer::exchange)) continue;
    const Instruction& received = receiver.program->instructions[receiver.transfers[position]];
    const Channel& channel = sender.program->streams[sent.stream];
    if (messages_of(sent, Access::read, channel.index_of(receiver.program->rank)) ==
        messages_of(received, Access::write, channel.index_of(sender.program->rank))) {
      continue;
    }
    fail("internal error: messages on '{}' do not match: {} meets {}", channel.name,
         sender.describe(position), receiver.describe(position));
  }
}

class TransferCheck {
 public:
  explicit TransferCheck(std::span<const Program> programs) : programs_(programs) {
    std::map<int, int> by_rank;
    for (int i = 0; i < programs.size(); ++i) by_rank[programs[i].rank] = i;
    expect(by_rank.size() == programs.size(), "each rank has one program");

    std::map<Channel, int> ids;
    for (const Program& program : programs) {
      std::vector<int>& channels = channels_of_.emplace_back();
      for (const Channel& channel : program.streams) {
        const auto [known, added] = ids.try_emplace(channel, members_.size());
        channels.push_back(known->second);
        if (!added) continue;
        names_.push_back(channel.name);
        std::map<int, Party>& members = members_.emplace_back();
        for (const int rank : channel.ranks) {
          const auto found = by_rank.find(rank);
          if (found != by_rank.end()) members[found->second] = {&programs[found->second]};
        }
      }
    }
    for (int i = 0; i < programs.size(); ++i) enlist(i);
  }

  void check_matches() const {
    for (std::size_t channel = 0; channel < members_.size(); ++channel) {
      for (const auto& [i, party] : members_[channel]) {
        const Party& first = members_[channel].begin()->second;
        if (&party == &first) continue;
        const auto [ours, theirs] = std::mismatch(
            first.transfers.begin(), first.transfers.end(), party.transfers.begin(),
            party.transfers.end(), [&, &other = party](int a, int b) {
              return match(first.program->instructions[a], other.program->instructions[b]);
            });
        if (ours == first.transfers.end() && theirs == party.transfers.end()) continue;
        const std::size_t position = ours - first.transfers.begin();
        fail("internal error: transfers on '{}' do not match: {} meets {}", names_[channel],
             first.describe(position), party.describe(position));
      }
      for (const auto& [i, sender] : members_[channel]) {
        for (const auto& [j, receiver] : members_[channel]) check_messages(sender, receiver);
      }
    }
  }

  /// Waits only point back, so a rank that runs one instruction at a time is the worst case. If all
  /// ranks end an iteration they stand as they stood before it, and so they end the next one too.
  void check_progress() const {
    std::vector<int> at(programs_.size(), -1), moving(programs_.size());
    for (int i = 0; i < moving.size(); ++i) moving[i] = i;
    std::vector<std::vector<int>> arrived(members_.size());
    while (!moving.empty()) {
      const int i = moving.back();
      moving.pop_back();
      const std::vector<Instruction>& instructions = programs_[i].instructions;
      do {
        ++at[i];
      } while (at[i] < instructions.size() &&
               !std::holds_alternative<Transfer>(instructions[at[i]].action));
      if (at[i] == instructions.size()) continue;
      const int channel = channels_of_[i][instructions[at[i]].stream];
      arrived[channel].push_back(i);
      if (arrived[channel].size() < members_[channel].size()) continue;
      moving.insert(moving.end(), arrived[channel].begin(), arrived[channel].end());
      arrived[channel].clear();
    }

    std::string stands;
    for (int i = 0; i < programs_.size(); ++i) {
      const Program& program = programs_[i];
      if (at[i] == program.instructions.size()) continue;
      stands += fmt::format("\n  rank {} stands at {}", program.rank, program.describe(at[i]));
    }
    if (!stands.empty()) fail("internal error: the programs can deadlock:{}", stands);
  }

 private:
  void enlist(int i) {
    const Program& program = programs_[i];
    for (int index = 0; index < program.instructions.size(); ++index) {
      const Instruction& instruction = program.instructions[index];
      if (!std::holds_alternative<Transfer>(instruction.action)) continue;
      std::map<int, Party>& members = members_[channels_of_[i][instruction.stream]];
      const auto party = members.find(i);
      if (party == members.end()) {
        fail("internal error: rank {} is no member of the channel of its {}", program.rank,
             program.describe(index));
      }
      party->second.transfers.push_back(index);
    }
  }

  std::span<const Program> programs_;
  std::vector<std::vector<int>> channels_of_;  // by program and stream
  // By channel: its name, and those of its ranks that are at hand, by program.
  std::vector<std::string> names_;
  std::vector<std::map<int, Party>> members_;
};

}  // namespace

void verify_transfers(std::span<const Program> programs) {
  const TransferCheck check(programs);
  check.check_matches();
  check.check_progress();
}

}  // namespace sennit
