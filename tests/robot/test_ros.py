from benchmarks.painting import make_picture_bundle
from tests.pictures.support import write_encoder
from tests.robot.support import ROOT, require_ros, run_with_ros
from vlnse.evaluation.calibration import UNDECIDED
from vlnse.pictures.torch_encoder import load_encoder


def test_the_node_with_real_rclpy(site_folder, tmp_path):
    require_ros()
    encoder = load_encoder(str(write_encoder(tmp_path / "encoder")))
    bundle = make_picture_bundle(tmp_path / "bundle", encoder.spec, ["prevalent"], UNDECIDED)
    checks = ROOT / "tests" / "robot" / "inside" / "node_checks.py"
    options = ["--noconftest", "-p", "no:cacheprovider", "--timeout=120", "--tb=short", "--durations=3"]
    print(run_with_ros(tmp_path, "-m", "pytest", checks, *options, SITE=site_folder, BUNDLE=bundle))
