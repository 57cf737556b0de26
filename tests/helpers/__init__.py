"""What several tests share. A test imports from here, and never from another test."""

from pathlib import Path

TESTS = Path(__file__).parent.parent
FIXTURES = TESTS / "fixtures"
ROOT = TESTS.parent
