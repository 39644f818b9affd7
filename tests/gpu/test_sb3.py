import torch
from stable_baselines3 import DQN

from memmapdict.integrations.sb3 import MemmapDictReplayBuffer


def test_dqn_ends_with_the_weights_that_its_own_buffer_gives(tmp_path):
    def weights(**options):
        model = DQN("MlpPolicy", "CartPole-v1", buffer_size=200, seed=0, device="cuda", **options).learn(300)
        assert model.replay_buffer.sample(2).observations.is_cuda
        return torch.nn.utils.parameters_to_vector(model.policy.parameters())

    ours = weights(replay_buffer_class=MemmapDictReplayBuffer, replay_buffer_kwargs={"path": tmp_path / "b"})
    assert torch.equal(ours, weights())
