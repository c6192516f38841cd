//! Reads the headers with which a caller says when a queued call is to run, and where its outcome is to be sent.

use std::time::Duration;

use actix_web::HttpRequest;
use hearth_db::CallbackTarget;
use hearth_engine::error::{Code, Result};

const DELAY: &str = "Hearth-Delay";
const AT: &str = "Hearth-At";
const CALLBACK: &str = "Hearth-Callback";
const CALLBACK_SECRET: &str = "Hearth-Callback-Secret";
/// A year, which may be a leap year.
const MAX_DELAY_MILLIS: i64 = 366 * 24 * 3_600_000;

/// Fails if a call that is not queued has any of these headers. To ignore one would run the call at the wrong time.
pub fn refuse_queue_headers(request: &HttpRequest) -> Result<()> {
    // Looking at each name's start costs a usual request less than four look-ups would.
    let own_names = request.headers().keys().filter(|name| name.as_str().starts_with("hearth-"));
    for name in own_names {
        if let Some(header) = [DELAY, AT, CALLBACK, CALLBACK_SECRET].into_iter().find(|header| name == header) {
            return Err(Code::Invalid.because(format!("`{header}` is for a queued call; add `Prefer: respond-async`")));
        }
    }
    Ok(())
}

/// Returns the time before which the call must not run, if it names one.
pub fn delayed_until(request: &HttpRequest, now: i64) -> Result<Option<i64>> {
    let time = match (single_header(request, DELAY)?, single_header(request, AT)?) {
        (None, None) => return Ok(None),
        (Some(_), Some(_)) => return Err(Code::Invalid.because(format!("give `{DELAY}` or `{AT}`, and not both"))),
        (Some(text), None) => millis_rounded_up(parse_delay(text)?).saturating_add(now),
        (None, Some(text)) => millis_rounded_up(parse_time(text)?),
    };
    if time - now > MAX_DELAY_MILLIS {
        return Err(Code::Invalid.because("a call can be queued up to a year ahead; queue it again when that is over"));
    }
    Ok(Some(time))
}

/// Rounding up keeps a call from running early.
fn millis_rounded_up(duration: Duration) -> i64 {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i64::MAX)
}

fn parse_delay(text: &str) -> Result<Duration> {
    // The parser would take `10M` for ten months, where most people mean minutes.
    humantime::parse_duration(text).ok().filter(|_| !text.contains('M')).ok_or_else(|| {
        Code::Invalid
            .because(format!("`{DELAY}` is a duration with its unit, such as 30s, 10m or 2d, and not {text:?}"))
    })
}

/// Returns how long after the Unix epoch the time in `text` is.
fn parse_time(text: &str) -> Result<Duration> {
    let time = text.parse::<jiff::Timestamp>().ok().filter(|time| time.as_second() > 0);
    time.map(|time| time.as_duration().unsigned_abs()).ok_or_else(|| {
        Code::Invalid.because(format!("`{AT}` is a time with its offset, as in YYYY-MM-DDThh:mm:ssZ, and not {text:?}"))
    })
}

/// Returns where the call's outcome is to be sent, if it names a URL.
pub fn callback(request: &HttpRequest) -> Result<Option<CallbackTarget>> {
    match (single_header(request, CALLBACK)?, single_header(request, CALLBACK_SECRET)?) {
        (Some(url), secret) => Ok(Some(CallbackTarget { url: url.into(), secret: secret.map(Into::into) })),
        (None, Some(_)) => Err(Code::Invalid.because(format!("`{CALLBACK_SECRET}` needs `{CALLBACK}`"))),
        (None, None) => Ok(None),
    }
}

fn single_header<'a>(request: &'a HttpRequest, name: &str) -> Result<Option<&'a str>> {
    let mut values = request.headers().get_all(name);
    let Some(value) = values.next() else { return Ok(None) };
    match str::from_utf8(value.as_bytes()) {
        Ok(text) if values.next().is_none() => Ok(Some(text)),
        _ => Err(Code::Invalid.because(format!("give one `{name}`, in UTF-8"))),
    }
}

#[cfg(test)]
mod tests {
    use actix_web::test::TestRequest;

    use super::*;

    /// 2030-01-01T00:00:00Z.
    const NOW: i64 = 1_893_456_000_000;

    fn delay_millis(headers: &[(&str, &str)]) -> Result<i64> {
        let request = headers.iter().fold(TestRequest::post(), |request, &header| request.append_header(header));
        Ok(delayed_until(&request.to_http_request(), NOW)?.unwrap() - NOW)
    }

    #[test]
    fn a_delay_counts_from_now() {
        assert_eq!(delay_millis(&[(DELAY, "1h 30s")]).unwrap(), 3_630_000);
    }

    #[test]
    fn a_time_may_have_an_offset_and_is_rounded_up() {
        assert_eq!(delay_millis(&[(AT, "2030-01-01T01:00:01.000001+01:00")]).unwrap(), 1001);
    }

    #[test]
    fn a_time_in_the_past_is_kept() {
        assert_eq!(delay_millis(&[(AT, "2029-12-31T23:59:59Z")]).unwrap(), -1000);
    }

    #[test]
    fn a_call_can_be_up_to_a_year_ahead() {
        assert!(delay_millis(&[(DELAY, "366d")]).is_ok());
        for header in [(DELAY, "367d"), (DELAY, "500000000000y"), (AT, "9999-01-01T00:00:00Z")] {
            assert!(delay_millis(&[header]).is_err(), "{header:?}");
        }
    }

    #[test]
    fn a_time_that_could_mean_several_things_is_refused() {
        let both = [(DELAY, "1s"), (AT, "2030-01-01T00:00:00Z")];
        for headers in [
            &[(DELAY, "600")][..],
            &[(DELAY, "10M")],
            &[(AT, "2030-01-01T09:00:00")],
            &[(DELAY, "1s"), (DELAY, "2s")],
            &both,
        ] {
            assert!(delay_millis(headers).is_err(), "{headers:?}");
        }
    }
}
