"""What each module of `torch_xla` holds, and what to use in place of the rest."""

VERSION = "2.9.0"

#: For each module, the homes of its names. A home that starts with a dot is in this package.
#: `new=old` gives a name other than the one at home.
_HOMES: dict[str, dict[str, str]] = {
    "": {
        ".names": "__version__=VERSION",
        ".runtime": "device devices real_devices device_count manual_seed",
        ".steps": "sync step compile",
        ".launching": "launch",
    },
    "_XLAC": {
        ".metrics": "_get_xla_tensors_text=graph_text _get_xla_tensors_hlo=get_stablehlo",
        ".spmd": "_get_xla_sharding_spec=sharding_spec",
    },
    "amp": {".training": "autocast GradScaler"},
    "amp.syncfree": {"torch.optim": "SGD Adam AdamW"},
    "backends": {".runtime": "set_mat_mul_precision get_mat_mul_precision"},
    "core.functions": {
        ".collectives": "all_reduce=all_reduce_with_grad all_gather=all_gather_with_grad"
    },
    "core.xla_builder": {".functions": "call_jax"},
    "core.xla_model": {
        ".runtime": """
            xla_device=device get_xla_supported_devices xla_real_devices xla_device_hw
            xla_device_kind is_xla_tensor get_memory_info set_rng_state=manual_seed get_rng_state
            fork_rng get_ordinal=global_ordinal get_local_ordinal=local_ordinal
            xrt_world_size=world_size is_master_ordinal master_print
        """,
        ".steps": "mark_step=sync wait_device_ops unlazy add_step_closure optimization_barrier_",
        ".collectives": """
            REDUCE_SUM REDUCE_MUL REDUCE_AND REDUCE_OR REDUCE_MIN REDUCE_MAX all_reduce all_gather
            reduce_scatter all_to_all collective_permute collective_broadcast rendezvous
            mesh_reduce do_on_ordinals
        """,
        ".training": "optimizer_step reduce_gradients broadcast_master_param",
        ".loading": "send_cpu_data_to_device",
        ".metrics": "RateTracker get_stablehlo",
        ".saving": "save",
    },
    "debug.metrics": {
        ".metrics": """
            counter_names counter_value clear_counters metric_names metric_data clear_metrics
            clear_all metrics_report short_metrics_report executed_fallback_ops
        """
    },
    "debug.profiler": {
        ".profiling": """
            Trace StepTrace trace_me=Trace start_trace stop_trace start_server trace_detached
        """
    },
    "distributed.data_parallel": {},
    "distributed.fsdp": {
        ".fsdp": "XlaFullyShardedDataParallel consolidate_sharded_model_checkpoints",
        ".training": "checkpoint_module",
    },
    "distributed.fsdp.wrap": {
        "torch.distributed.fsdp.wrap": """
            always_wrap_policy lambda_auto_wrap_policy size_based_auto_wrap_policy
            transformer_auto_wrap_policy
        """
    },
    "distributed.parallel_loader": {".loading": "MpDeviceLoader ParallelLoader PerDeviceLoader"},
    "distributed.spmd": {
        ".spmd": """
            Mesh HybridMesh ShardingSpec XLAShardedTensor mark_sharding mark_sharding_with_gradients
            clear_sharding get_1d_mesh set_global_mesh get_global_mesh xla_distribute_tensor
            xla_distribute_module
        """
    },
    "distributed.spmd.debugging": {".spmd": "visualize_tensor_sharding"},
    "distributed.xla_backend": {},
    "distributed.xla_multiprocessing": {".launching": "spawn MpModelWrapper MpSerialExecutor"},
    "experimental": {".steps": "eager_mode is_eager_mode eager_mode_context compile"},
    "experimental.assume_pure": {".functions": "assume_pure"},
    "experimental.custom_kernel": {
        ".functions": "flash_attention make_kernel_from_pallas jax_import_guard"
    },
    "experimental.distributed_checkpoint": {
        ".checkpoints": "CheckpointManager prime_optimizer",
        "torch.distributed.checkpoint": """
            SPMDSavePlanner=DefaultSavePlanner SPMDLoadPlanner=DefaultLoadPlanner
        """,
    },
    "experimental.fori_loop": {".functions": "fori_loop", "torch": "while_loop"},
    "experimental.gru": {"torch.nn": "GRU"},
    "experimental.pjrt_backend": {},
    "experimental.scan": {".functions": "scan"},
    "experimental.scan_layers": {".functions": "scan_layers"},
    "experimental.spmd_fully_sharded_data_parallel": {".fsdp": "SpmdFullyShardedDataParallel"},
    "runtime": {
        ".runtime": """
            device_type set_device_type is_bf16_supported world_size global_ordinal local_ordinal
            process_index=global_ordinal process_count local_process_count host_index
            global_device_count=process_count local_device_count addressable_device_count
            global_runtime_device_count addressable_runtime_device_count is_spmd initialize_cache
        """,
        ".launching": "use_spmd get_master_ip",
    },
    "test.test_utils": {
        ".reporting": """
            now print_training_update print_test_update get_summary_writer write_to_summary
            close_summary_writer
        """
    },
    "utils.checkpoint": {".training": "checkpoint"},
    "utils.serialization": {".saving": "save load TensorReference"},
    "utils.utils": {".loading": "SampleGenerator", ".runtime": "getenv_as"},
}
_HOMES["distributed.spmd.xla_sharding"] = _HOMES["distributed.spmd"]
_HOMES["distributed.fsdp.utils"] = {".training": "checkpoint_module"}

#: By a part of the name. The first that matches applies.
_INSTEAD = {
    "stablehlo_custom_call": "Use .cpu() and .to(device), or lazytpu.call_jax.",
    "stablehlo": "Use lazytpu.export, or lazytpu.graph(...).stablehlo().",
    "zero_redundancy": "Use XlaFullyShardedDataParallel, which shards optimizer state too.",
    "SyncBatchNorm": "Use torch.nn.SyncBatchNorm.",
    "gradient_accumulation": "Call backward() in a plain loop, whose turns are compiled once.",
    "quantized": "Use torchao.",
    "attention": "Use torch.nn.functional.scaled_dot_product_attention, or flex_attention.",
    "manual_sharding": "Use lazytpu.call_jax, or torch.distributed.",
    "auto_policy": "Use lazytpu.parallel.fully_shard, or mark_sharding.",
    "data_parallel": "Use torch_xla.launch, or lazytpu.parallel.data_parallel.",
    "fsdp": "Use torch.distributed.fsdp.fully_shard, or lazytpu.parallel.fully_shard.",
    "checkpoint": "Use lazytpu.parallel.save_checkpoint and load_checkpoint.",
    "shard": "Use lazytpu.Mesh, lazytpu.shard and lazytpu.parallel.spec_of.",
    "spmd": "Use lazytpu.Mesh and lazytpu.shard.",
    "kernel": "Call the Pallas kernel through lazytpu.call_jax.",
    "builder": "Write it in JAX, and call it through lazytpu.call_jax.",
    "op_registry": "Write it in JAX, and call it through lazytpu.call_jax.",
    "triton": "Call a Pallas kernel through lazytpu.call_jax.",
    "dynamo": 'Use torch.compile(backend="openxla").',
    "profiler": "Use start_trace and stop_trace, or torch.profiler.",
    "debug": "Use lazytpu.explain(), lazytpu.metrics() and lazytpu.graph().",
    "_XLAC": "Use lazytpu.explain(), lazytpu.metrics() and lazytpu.graph().",
    "distributed": "Use torch.distributed.",
    "xla_model": "Use torch.distributed for collectives, and torch.lazytpu for the device.",
    "runtime": "Use torch.lazytpu for the device, and torch.distributed for ranks.",
    "": "Use PyTorch's own API on the device, and lazytpu.mark_step() after each step.",
}


def _with_parents(module: str) -> list[str]:
    parts = ["torch_xla", *filter(None, module.split("."))]
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


MODULES = {name for module in _HOMES for name in _with_parents(module)}


def members(module: str) -> dict[str, str]:
    """The `module:name` behind each of a module's names."""
    found = {}
    for home, listed in _HOMES.get(module.partition(".")[2], {}).items():
        home = f"{__package__}{home}" if home.startswith(".") else home
        for entry in listed.split():
            name, _, at_home = entry.partition("=")
            found[name] = f"{home}:{at_home or name}"
    return found


def refusal(name: str) -> str:
    instead = next(advice for part, advice in _INSTEAD.items() if part in name)
    return f"lazytpu does not provide {name}. {instead}"
