"""V-GPS (arXiv 2410.13816): a critic that was learned offline re-ranks the samples of a policy that it never saw."""

from robopolicy.rl.ranking import Ranking, RankingSettings

Config = RankingSettings


class Vgps(Ranking):
    defaults = {
        "foresight": 0.1,
        "estimator": False,
        "gamma": 0.985,
        "replay_size": 1_000_000,
    }
    config: Config
