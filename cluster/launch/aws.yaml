# Ray's VM launcher, on AWS. Fill in the two CHANGE_ME values, then from the repository's root:
#   ray up cluster/launch/aws.yaml
# docs/cluster.md has the rest.
cluster_name: marl
auth_mode: token
max_workers: 28
idle_timeout_minutes: 5
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &machine
      InstanceType: m6i.2xlarge
      ImageId: ami-CHANGE_ME  # Ubuntu 24.04 with NVIDIA's driver, 580 or later
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 256}}]
  learner:
    max_workers: 4
    resources: {GPU: 4, marl_learner: 32}  # 8 for each GPU
    node_config: {<<: *machine, InstanceType: g6e.12xlarge}
  rollout:
    max_workers: 16
    resources: {GPU: 1, marl_engine: 8}
    node_config: {<<: *machine, InstanceType: g6e.2xlarge, InstanceMarketOptions: {MarketType: spot}}
  tools:
    max_workers: 8
    resources: {marl_worker: 4, marl_tools: 2}
    node_config: *machine

file_mounts:
  ~/marl: .
rsync_exclude: ["**/.git", "**/.env"]
rsync_filter: [.gitignore]

setup_commands:
  - sudo apt-get update && sudo apt-get install -y bubblewrap build-essential nfs-common python3-dev python3-venv
  # An EFS file system that admits the cluster's security group.
  - >-
    mountpoint -q /shared || (sudo mkdir -p /shared
    && sudo mount -t nfs4 fs-CHANGE_ME.efs.us-west-2.amazonaws.com:/ /shared && sudo chown ubuntu /shared)
  - >-
    python3 -m venv ~/venv
    && ~/venv/bin/pip install --constraint ~/marl/constraints-gpu.txt "$HOME/marl[gpu,all]" boto3
  - >-
    grep -q MARL_CACHE ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH MARL_CACHE=/shared/cache
    HF_HOME=/shared/huggingface RAY_JOB_STOP_WAIT_TIME_S=600' >> ~/.bashrc
head_setup_commands: []

# The dashboard stays on the head's loopback address. `ray dashboard` tunnels to it.
head_start_ray_commands:
  - ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
