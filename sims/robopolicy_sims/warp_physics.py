"""Advances a batch with MuJoCo Warp: on a GPU if there is one, and otherwise, slowly, on the CPU.

The batch stays the one record of every simulation, and works out poses and contacts once a control step. So tasks,
servos and cameras are the same for either physics.
"""

import copy

import mujoco
import numpy as np
from mujoco.batch import Batch

from robopolicy.arrays import Ints
from robopolicy.errors import UserError, import_extra

_INPUTS, _STATE = ("ctrl", "mocap_pos", "mocap_quat"), ("qpos", "qvel", "act", "qacc_warmstart")
_VARIED = (
    *(
        "actuator_gainprm",
        "actuator_biasprm",
        "actuator_forcerange",
        "dof_damping",
        "dof_frictionloss",
        "dof_invweight0",
    ),
    *("body_mass", "body_inertia", "body_subtreemass", "body_invweight0", "geom_friction", "pair_friction"),
)
_MOST_CONTACTS, _MOST_CONSTRAINTS = 96, 400  # in each simulation


class WarpPhysics:
    def __init__(self, batch: Batch) -> None:
        self._batch, self._engine, self._warp = batch, import_extra("mujoco_warp", "warp"), import_extra("warp", "warp")
        self._warp.config.log_level = self._warp.LOG_WARNING  # It would greet on standard output.
        model, flags = copy.copy(batch.model), mujoco.mjtDisableBit
        model.opt.disableflags &= ~(int(flags.mjDSBL_MIDPHASE) | int(flags.mjDSBL_AUTORESET))
        model.opt.disableflags |= int(flags.mjDSBL_SENSOR)
        try:
            self._model = self._engine.put_model(model, dict.fromkeys(_VARIED, batch.nsim))
        except NotImplementedError as error:
            raise UserError(f"MuJoCo Warp cannot run this scene: {error}") from error
        self._data = self._engine.make_data(model, batch.nsim, nconmax=_MOST_CONTACTS, njmax=_MOST_CONSTRAINTS)
        self._graph = None

    def step(self, ids: Ints, substeps: int) -> None:
        """Every simulation is advanced, and all but `ids` are then forgotten."""
        batch, warp = self._batch, self._warp
        for field in _VARIED:
            if (values := batch.expanded(field)) is not None and values.size:
                getattr(self._model, field).assign(values.astype(np.float32))
        for field in (*_INPUTS, *_STATE):
            if (values := batch.bind(field)).size:
                getattr(self._data, field).assign(values.astype(np.float32))
        for _ in range(substeps):
            if self._graph:
                warp.capture_launch(self._graph)
            else:
                self._engine.step(self._model, self._data)
        if self._graph is None and warp.get_device().is_cuda:  # Launching each small kernel takes longer than it runs.
            with warp.ScopedCapture() as capture:
                self._engine.step(self._model, self._data)
            self._graph = capture.graph
        for field in _STATE:
            batch.bind(field)[ids] = getattr(self._data, field).numpy()[ids]
        batch.forward(ids)
