# Nodes of eight H100 SXM 80 GB on NVSwitch, with eight 400 Gbit/s adapters.
device:
  kind: cuda
  architecture: 90
  memory: 78GiB
  spread: 0.00685
  speeds:
    - precision: bf16
      peak_tflops: 989
      bandwidth: 2380GB
      launch_us: 4
      kernels:
        - {match: "linear*", tflops: 679, half: [32.1, 32.1, 32.1], tile: 64}
        # Sennit's own kernels are estimated from their machine code.
        - {match: "grouped_linear*", tflops: 400, half: [64, 64, 64], tile: 64}
        - {match: "attention*_tensor_core", tflops: 280, half: [256, 32, 0], tile: 64}
        - {match: "attention*_fp32", tflops: 15}
        # cuDNN's follows the times that NVIDIA publishes for it.
        - {match: "attention_backward*", tflops: 700, half: [1100, 32, 0], tile: 32}
        - {match: "attention*", tflops: 820, half: [600, 32, 0], tile: 32}
        # These three are guesses.
        - {match: "delta_rule*", tflops: 100}
        - {match: "fp8_*", tflops: 1300, half: [128, 128, 128], tile: 128}
        - {match: "quantize*", bandwidth: 1650GB}
        - {match: adamw, bandwidth: 3000GB}
    - precision: fp32
      peak_tflops: 67
      bandwidth: 3000GB
      launch_us: 4
      kernels:
        - {match: "attention*_fp32", tflops: 15}
        - {match: "delta_rule*", tflops: 15}
node: {ranks: 8, cores: 112, memory: 2TB, bandwidth: 400GB}
links:
  host: {bandwidth: 50GB, latency_us: 10}
  node: {bandwidth: 375GB, latency_us: 6}
  network: {bandwidth: 360GB, latency_us: 20}
nvme: {capacity: 30TB, read: 45GB, write: 25GB}
