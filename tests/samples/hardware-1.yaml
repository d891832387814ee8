format: 1
name: Example
device: cuda
count: 16
per_node: 4
tflops: {fp32: 20.0, tf32: 150.0, fp16: 300.0, bf16: 300.0}
sustained: 0.5
memory_gib: 40.0
memory_gb_per_s: 1500.0
link: {gb_per_s: 200.0, latency_us: 2.0, sustained: 1.0}
network: {gb_per_s: 25.0, latency_us: 12.0, sustained: 0.7}
host_memory_gib: 128.0
host_gb_per_s: 25.0
nvme_gb_per_s: 3.0
usd_per_hour: 1.5
