# accelerate launch --config_file zero2.yaml your_script.py
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
num_machines: 1
num_processes: 8
