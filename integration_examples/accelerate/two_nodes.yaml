# On each node: accelerate launch --config_file two_nodes.yaml --machine_rank N --main_process_ip HOST your_script.py
# Where the nodes share no disk, also set save_on_each_node=True in DPOConfig.
distributed_type: MULTI_GPU
main_process_port: 29500
rdzv_backend: static
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
num_machines: 2
num_processes: 16
