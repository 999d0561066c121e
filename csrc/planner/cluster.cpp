#include "planner/cluster.h"

#include "config/types.h"
#include "config/yaml.h"
#include "core/error.h"

namespace sennit::planner {
namespace {

using namespace config;

constexpr Number kPositive{Number::Range::positive}, kNonNegative{Number::Range::non_negative};
constexpr Integer kCount{1, 1 << 20};

struct Bandwidth : Size {
  static std::string takes() { return "the bytes of one second, such as 25GB"; }
};

Record<Speed> speed_keys() {
  const Record<KernelSpeed> kernel{{
      key("match", &KernelSpeed::match, Pattern{}),
      key("tflops", &KernelSpeed::tflops, kPositive),
      key("bandwidth", &KernelSpeed::bandwidth, Bandwidth{}),
      key("half", &KernelSpeed::half, List{kNonNegative, "a list of three"}),
      key("tile", &KernelSpeed::tile, kCount),
      key("up_to", &KernelSpeed::up_to, Optional{Size{}}),
  }};
  return {{
              key("precision", &Speed::precision, Choice{{"any", "fp32", "bf16"}}),
              key("peak_tflops", &Speed::peak_tflops, kPositive),
              key("bandwidth", &Speed::bandwidth, Bandwidth{}),
              key("threads", &Speed::threads, kCount),
              key("launch_us", &Speed::launch_us, kNonNegative),
              key("kernels", &Speed::kernels, List{kernel}),
          },
          3};
}

Record<Cluster> cluster_keys() {
  const Record<DeviceSpec> device{
      {
          key("kind", &DeviceSpec::kind, Choice{{"cpu", "cuda"}}),
          key("speeds", &DeviceSpec::speeds, List{speed_keys()}),
          key("memory", &DeviceSpec::memory, Size{}),
          key("spread", &DeviceSpec::spread, kNonNegative),
          key("architecture", &DeviceSpec::architecture, Integer{80, 999}),
      },
      2};
  const Record<NodeSpec> node{{
                                  key("memory", &NodeSpec::memory, Size{}),
                                  key("cores", &NodeSpec::cores, kCount),
                                  key("bandwidth", &NodeSpec::bandwidth, Bandwidth{}),
                                  key("ranks", &NodeSpec::ranks, Optional{kCount}),
                              },
                              3};
  const Optional link{Record<Link>{{
      key("bandwidth", &Link::bandwidth, Bandwidth{}),
      key("sum_bandwidth", &Link::sum_bandwidth, Optional{Bandwidth{}}),
      key("latency_us", &Link::latency_us, kNonNegative),
  }}};
  const Record<Links> links{{
      key("host", &Links::host, link.type),
      key("node", &Links::node, link),
      key("network", &Links::network, link),
      key("storage", &Links::storage, link),
  }};
  const Record<Drives> drives{{
                                  key("capacity", &Drives::capacity, Size{}),
                                  key("read", &Drives::read, Bandwidth{}),
                                  key("write", &Drives::write, Bandwidth{}),
                              },
                              3};
  return {{
              key("device", &Cluster::device, device),
              key("node", &Cluster::node, node),
              key("links", &Cluster::links, links),
              key("nvme", &Cluster::nvme, Optional{drives}),
          },
          3};
}

}  // namespace

Cluster parse_cluster(std::string_view yaml, const std::string& source) {
  Problems problems;
  Cluster cluster{.source = source};
  if (const std::optional<ConfigValue> root =
          parse_yaml(yaml, source, TextOrigin::file, problems)) {
    if (root->is_null()) {
      refuse("the cluster file {} is empty; `sennit calibrate -o FILE` writes one", source);
    }
    const Record<Cluster> keys = cluster_keys();
    keys.read(*root, cluster, {"cluster", keys.takes(), problems});
  }
  if (problems.count() == 0 && !cluster.is_cpu()) {
    if (cluster.device.memory == 0) problems.add(source, "a GPU needs cluster.device.memory");
    if (!cluster.node.ranks) problems.add(source, "GPUs need cluster.node.ranks: how many a node");
  }
  problems.refuse_if_any("the cluster file");
  return cluster;
}

Cluster with_slow_links(Cluster cluster) {
  const auto halve = [](std::int64_t& bandwidth) { bandwidth -= bandwidth / 2; };
  const auto slow_down = [&](Link& link) {
    halve(link.bandwidth);
    if (link.sum_bandwidth) halve(*link.sum_bandwidth);
    link.latency_us *= 2;
  };
  slow_down(cluster.links.host);
  if (cluster.links.node) slow_down(*cluster.links.node);
  if (cluster.links.network) slow_down(*cluster.links.network);
  if (cluster.nvme) {
    halve(cluster.nvme->read);
    halve(cluster.nvme->write);
  }
  return cluster;
}

}  // namespace sennit::planner
