# A Ray cluster of CPU machines on Google Cloud. Fill in the project, then, from the checkout's root:
#
#     pip install '.[ray]' 'ray[default]' google-api-python-client cryptography
#     ray up launch/ray.yaml
#     ray exec launch/ray.yaml 'cd jaxtransfer && RAY_ADDRESS=auto jaxtransfer sweep \
#       launch/study.toml --executor ray --out gs://my-bucket/study'
#     ray down launch/ray.yaml
#
# The head node is billed until `ray down`. Worker nodes scale with the number of runs.
cluster_name: jaxtransfer
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: gcp
  project_id: my-project
  region: us-east5
  availability_zone: us-east5-b

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # The head node trains no runs.
    node_config:
      machineType: n2-standard-4
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 100
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2204-lts
  worker:
    min_workers: 0
    # The autoscaler starts a node only if it declares all that a run requests. This is 56 of 64 GiB.
    resources: {CPU: 16, memory: 60129542144}
    node_config:
      machineType: n2-standard-16
      disks: *disks
      scheduling:
        provisioningModel: SPOT
        instanceTerminationAction: DELETE
      serviceAccounts: # Ray creates this account for the head node. It can write to buckets.
        - email: ray-autoscaler-sa-v1@my-project.iam.gserviceaccount.com
          scopes: ["https://www.googleapis.com/auth/cloud-platform"]

file_mounts:
  ~/jaxtransfer: .
rsync_exclude: [.git]
rsync_filter: [.gitignore]

setup_commands:
  - bash ~/jaxtransfer/jaxtransfer/cloud/setup.sh ~/jaxtransfer ray
  - grep -q jaxtransfer-env ~/.bashrc || echo 'source ~/jaxtransfer-env/bin/activate' >> ~/.bashrc
  # Dependencies of Ray's autoscaler.
  - ~/jaxtransfer-env-uv/bin/uv pip install --python ~/jaxtransfer-env 'ray[default]' google-api-python-client cryptography
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=1000000000
