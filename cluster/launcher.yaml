# Ray's cluster launcher on AWS: a small head on demand, and spot GPU nodes that start when a run asks for them.
# Set the container's image, the bucket, and the ImageId. This prints the region's newest machine image with Docker and
# NVIDIA's driver:
#   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text \
#     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
# Then:
#   ray up cluster/launcher.yaml
#   ray exec cluster/launcher.yaml --tmux 'autotune --budget 24h --gpus 8 --address auto --data s3://my-bucket/corpus --storage s3://my-bucket/runs --resume-if-exists'
cluster_name: autotune
auth_mode: token
max_workers: 2
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: my-account/autotune  # built from cluster/Dockerfile
  container_name: autotune
  worker_run_options: [--shm-size=16g]

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.4xlarge
      # Given none, Ray takes a machine image of Ubuntu 18.04 and CUDA 11.2, which is too old for torch.
      ImageId: &machine_image ami-SET-ME
      # It holds the data's cache and three checkpoints.
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 1000}}]
  gpus:
    min_workers: 0
    max_workers: 2
    resources: {}
    node_config:
      InstanceType: g6e.12xlarge  # 4 x L40S
      ImageId: *machine_image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 1000}}]

setup_commands: []
head_setup_commands: []
