"""Every rule and schedule with its options away from their defaults, for any test to run over.

The values are large enough that a missing term shows within a few steps.
"""

from gradwire_service.optim import RULES

UPDATE_RULES = {name: kind for name, kind in RULES.items() if not kind.needs_solver}
"""Those with an update of their own. The others are tested in tests/solvers."""

_DECAYS = {"weight_decay": 0.1, "maximize": True}
_L2 = {**_DECAYS, "decoupled_weight_decay": False}
_DECOUPLED = {**_DECAYS, "decoupled_weight_decay": True}
_MOMENTS = {"lr": 0.02, "betas": [0.8, 0.95], "eps": 0.05}
_MUON = {
    "lr": 0.02,
    "momentum": 0.8,
    "ns_coefficients": [3.0, -3.2, 1.2],
    "ns_steps": 4,
    "eps": 3.0,
    "adamw_lr_ratio": 0.5,
    "adamw_betas": [0.7, 0.9],
    "adamw_eps": 0.05,
}
_SOAP = {"name": "soap", **_MOMENTS, "precondition_frequency": 3, "max_precondition_dim": 6}
_PRODIGY = {"name": "prodigy", **_MOMENTS, "lr": 0.7, "d0": 0.01, "d_coef": 1.5}

# Newton comes last: it alone needs a `hessian` with each step.
RULE_SETTINGS = [
    {"name": "sgd", "lr": 0.02, **_DECOUPLED},
    {"name": "sgd", "lr": 0.02, "momentum": 0.8, "dampening": 0.3, **_L2},
    {"name": "sgd", "lr": 0.02, "momentum": 0.8, "nesterov": True},
    {"name": "sgd", "lr": 0.02, "momentum": 0.8, "dampening": 0.8, "dampen_first_step": True},
    {"name": "momentum", "lr": 0.02, "momentum": 0.8, **_DECOUPLED},
    {"name": "nesterov", "lr": 0.02, "momentum": 0.8, **_DECOUPLED},
    {"name": "delayed_nesterov", "lr": 0.02, "momentum": 0.8, "period": 3, "momentum_share": 0.2}
    | _DECOUPLED,
    {"name": "adagrad", "lr": 0.1, "lr_decay": 0.02, "initial_accumulator_value": 0.5, "eps": 0.1},
    {"name": "adagrad", "lr": 0.1, "eps": 0.5, "eps_inside_sqrt": True, **_DECOUPLED},
    {"name": "rmsprop", "lr": 0.02, "alpha": 0.9, "eps": 0.05, "momentum": 0.5, "centered": True},
    {"name": "rmsprop", "lr": 0.02, "eps": 0.05, "eps_inside_sqrt": True, **_DECOUPLED},
    {"name": "adadelta", "lr": 0.5, "rho": 0.8, "eps": 1e-3, **_DECOUPLED},
    {"name": "adam", **_MOMENTS, "amsgrad": True, **_DECOUPLED},
    {"name": "adam", **_MOMENTS, **_L2},
    {"name": "adam", **_MOMENTS, "eps_before_correction": True},
    {"name": "adamw", **_MOMENTS, "weight_decay": 0.1},
    {"name": "adamw", **_MOMENTS, "eps_before_correction": True},
    {"name": "adamw", **_MOMENTS, "amsgrad": True, **_L2},
    {"name": "nadam", **_MOMENTS, "momentum_decay": 0.3, **_DECOUPLED},
    {"name": "radam", **_MOMENTS, **_DECOUPLED},
    {"name": "adamax", **_MOMENTS, **_DECOUPLED},
    {"name": "yogi", **_MOMENTS, "initial_accumulator_value": 0.3, **_DECOUPLED},
    {"name": "fedadam", **_MOMENTS, **_DECOUPLED},
    {"name": "fedyogi", **_MOMENTS, **_L2},
    {"name": "fedadagrad", **_MOMENTS, **_DECOUPLED},
    {"name": "lion", "lr": 0.01, "betas": [0.8, 0.9], "weight_decay": 0.1},
    {"name": "lion", "lr": 0.01, **_L2},
    {"name": "rprop", "lr": 0.02, "etas": [0.6, 1.4], "step_sizes": [0.005, 0.05], **_DECOUPLED},
    {"name": "asgd", "lr": 0.05, "lambd": 0.2, "alpha": 0.6, "t0": 3, **_L2},
    {"name": "asgd", "lr": 0.05, **_DECOUPLED},
    {"name": "schedule_free_adamw", **_MOMENTS, "warmup_steps": 7, "r": 0.5, "weight_decay": 0.1},
    {"name": "schedule_free_adamw", **_MOMENTS, "warmup_steps": 7, "weight_lr_power": 1.5, **_L2},
    {"name": "lamb", **_MOMENTS, "weight_decay": 0.1},
    {"name": "lamb", **_MOMENTS, **_L2},
    {"name": "adafactor", "lr": 0.09, "beta2_decay": -0.6, "eps": [0.5, 0.9], "d": 1.1, **_L2},
    {"name": "adafactor", "weight_decay": 0.1},
    {"name": "muon", **_MUON, "weight_decay": 0.2},
    {"name": "muon", "lr": 0.02, "nesterov": False, "adjust_lr_fn": "match_rms_adamw", **_L2},
    {**_SOAP, "shampoo_beta": 0.8, **_DECOUPLED},
    {**_SOAP, "merge_dims": True, "precondition_1d": True, **_L2}
    | {"correct_bias": False, "normalize_gradient": True},
    {**_PRODIGY, "beta3": 0.9, "use_bias_correction": True, **_DECOUPLED},
    {**_PRODIGY, "growth_rate": 1.1, "safeguard_warmup": True, **_L2},
    {"name": "newton", "lr": 0.5, "damping": 0.3, **_DECOUPLED},
]

# Each changes its rate within a dozen updates. `hunt`, and `plateau` with `every`, need a `loss`.
SCHEDULE_SETTINGS = [
    {"warmup_steps": 3, **options}
    for options in [
        {"name": "constant"},
        {"name": "power", "steps": 4, "power": 1.5},
        {"name": "exponential", "steps": 4, "factor": 0.5, "staircase": True},
        {"name": "piecewise", "boundaries": [2, 4], "values": [0.03, 0.02, 0.01]}
        | {"steps_per_epoch": 2},
        {"name": "cosine", "total_steps": 28, "min_lr": 1e-4}
        | {"restarts": 2, "restart_growth": 2, "restart_decay": 0.5},
        {"name": "linear", "total_steps": 10, "min_lr": 1e-4},
        {"name": "wsd", "total_steps": 10, "decay_steps": 4, "decay_shape": "sqrt", "min_lr": 1e-4},
        {"name": "cyclic", "step_size_up": 2, "step_size_down": 3, "total_steps": 17}
        | {"mode": "exp_range", "gamma": 0.9, "min_lr": 1e-4},
        {"name": "one_cycle", "total_steps": 20, "pct_start": 0.25, "anneal_strategy": "linear"}
        | {"div_factor": 10, "final_div_factor": 100, "three_phase": True},
        {"name": "plateau", "mode": "max", "factor": 0.5, "patience": 1, "cooldown": 1, "every": 2}
        | {"threshold": 0.1, "threshold_mode": "abs", "min_lr": 1e-4, "eps": 1e-9},
        {"name": "hunt", "divisor": 2, "probe_steps": 4, "max_probes": 3},
    ]
]
