# Nodes of eight A100 80 GB on NVSwitch, with eight 200 Gbit/s adapters.
device:
  kind: cuda
  architecture: 80
  memory: 78GiB
  spread: 0.0454
  speeds:
    - precision: bf16
      peak_tflops: 312
      bandwidth: 1600GB
      launch_us: 5
      kernels:
        - {match: "linear*", tflops: 241, half: [47.8, 47.8, 47.8], tile: 64}
        # Sennit's own kernels are estimated from their machine code.
        - {match: "grouped_linear*", tflops: 190, half: [64, 64, 64], tile: 64}
        - {match: "attention*_fp32", tflops: 5}
        - {match: "attention*", tflops: 82.9, half: [2048, 32, 0], tile: 32} # fitted
        - {match: "delta_rule*", tflops: 50} # a guess
        - {match: adamw, bandwidth: 1600GB}
    - precision: fp32
      peak_tflops: 19.5
      bandwidth: 1600GB
      launch_us: 5
      kernels:
        - {match: "attention*_fp32", tflops: 5}
        - {match: "delta_rule*", tflops: 5}
node: {ranks: 8, cores: 128, memory: 2TB, bandwidth: 250GB}
links:
  host: {bandwidth: 12GB, latency_us: 10}
  node: {bandwidth: 225GB, latency_us: 8}
  network: {bandwidth: 160GB, latency_us: 25}
nvme: {capacity: 30TB, read: 25GB, write: 20GB}
