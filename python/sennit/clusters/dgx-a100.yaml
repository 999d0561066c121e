# Nodes of eight A100 80 GB on NVSwitch, with eight 200 Gbit/s adapters.
device:
  kind: cuda
  memory: 75GiB
  spread: 0.03
  speeds:
    - precision: bf16
      peak_tflops: 312
      bandwidth: 1200GB
      launch_us: 5
      kernels:
        - {match: "linear*", tflops: 260, half: [64, 64, 64], tile: 64}
        - {match: "attention*", tflops: 100, half: [512, 32, 0], tile: 32}
        - {match: adamw, bandwidth: 1600GB}
    - {precision: fp32, peak_tflops: 19.5, bandwidth: 1600GB, launch_us: 5}
node: {ranks: 8, cores: 128, memory: 2TB, bandwidth: 250GB}
links:
  host: {bandwidth: 12GB, latency_us: 10}
  node: {bandwidth: 220GB, latency_us: 8}
  network: {bandwidth: 160GB, latency_us: 25}
nvme: {capacity: 30TB, read: 25GB, write: 20GB}
