# accelerate launch --config_file ddp.yaml your_script.py
distributed_type: MULTI_GPU
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
num_machines: 1
num_processes: 8
