"""Prints the token that AWS's own signer makes for a region and a time."""

import sys
from datetime import datetime
from unittest.mock import patch

from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token

region, time = sys.argv[1:]
with patch("botocore.auth.get_current_datetime", return_value=datetime.fromisoformat(time)):
    print(generate_auth_token(region)[0])
