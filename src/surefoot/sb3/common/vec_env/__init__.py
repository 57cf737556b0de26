"""SB3's vector environments and their wrappers."""

from surefoot.sb3.common.vec_env.base_vec_env import VecEnv, VecEnvWrapper
from surefoot.sb3.common.vec_env.dummy_vec_env import DummyVecEnv
from surefoot.sb3.common.vec_env.subproc_vec_env import SubprocVecEnv
from surefoot.sb3.common.vec_env.vec_check_nan import VecCheckNan
from surefoot.sb3.common.vec_env.vec_frame_stack import VecFrameStack
from surefoot.sb3.common.vec_env.vec_monitor import VecMonitor
from surefoot.sb3.common.vec_env.vec_normalize import VecNormalize, sync_envs_normalization
from surefoot.sb3.common.vec_env.vec_transpose import VecTransposeImage
from surefoot.sb3.common.vec_env.vec_video_recorder import VecVideoRecorder

__all__ = [
    "DummyVecEnv",
    "SubprocVecEnv",
    "VecCheckNan",
    "VecEnv",
    "VecEnvWrapper",
    "VecFrameStack",
    "VecMonitor",
    "VecNormalize",
    "VecTransposeImage",
    "VecVideoRecorder",
    "sync_envs_normalization",
]
