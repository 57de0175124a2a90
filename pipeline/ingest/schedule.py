"""Evaluates cron expressions and sleeps until their times."""

import time
from datetime import datetime
from zoneinfo import ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError
from tzlocal import get_localzone

from scenetag.pipeline.errors import ScenetagError

# A sleep does not count the time for which the machine is suspended.
MAX_SLEEP_SECONDS = 60


def get_next_run_time(expression: str) -> datetime:
    """Returns a time in the local time zone. Raises ValueError if `expression` is invalid."""
    try:
        return next(CronSim(expression, datetime.now(get_localzone())))
    except CronSimError as error:
        raise ValueError(str(error).lower()) from error
    except ZoneInfoNotFoundError as error:
        raise ScenetagError("The machine's time zone is unknown. Set TZ to a name such as Europe/Paris.") from error
    except StopIteration:
        raise ValueError("that day never comes") from None


def sleep_until(wake_time: datetime) -> None:
    while (seconds := wake_time.timestamp() - time.time()) > 0:
        time.sleep(min(seconds, MAX_SLEEP_SECONDS))
