"""The part of a URL that is safe to show.

Cameras take secrets in the user part, the query and even the path, under names of their own. So
nothing is searched for: a piece is shown only if it is of a form that is known to be harmless.
"""

import hashlib
import os
import re

HIDDEN = "..."
_SCHEME = re.compile(
    r"([a-zA-Z][\w+]+)://|(rts?ps?|rtmps?|https?|udp|tcp|srt)(?::+[/\\]*|;?//)", re.IGNORECASE
)
_HOST = re.compile(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?(?=[/?#]|$)")
_WORD = (
    r"(?:api|av|axis|bin|cam|camera|cgi|ch|channels?|clips?|feed|h26[45]|hls|index|isapi|live|"
    r"main|media|mjpe?g|onvif|play|preview|profile|realmonitor|streams?|streaming|sub|videos?)"
)
_PLAIN_SEGMENT = re.compile(
    rf"|\d{{1,3}}|(?:{_WORD}[-_.]?\d{{0,3}}[-_.]?){{1,4}}(?:amp|sdp)?|"
    r"[a-z]{1,12}(?:[-_]?\d{1,4})?\.(?:avi|cgi|flv|jpe?g|m3u8|mjpe?g|mkv|mov|mp4|png|ts|webm)",
    re.IGNORECASE,
)
_PLAIN_PARAMETER = re.compile(
    r"(?:cam|camera|ch|chn|channel|profile|stream|subtype)=(?:\d{1,3}|main|sub)", re.IGNORECASE
)
_CREDENTIAL = re.compile(
    r"[\w-]*(?:auth|credential|date|expires|key|pass|pwd|secret|sig|token|user|usr)[\w-]*=[^&/;]*",
    re.IGNORECASE,
)


def looks_like_url(text: str) -> bool:
    """Mistyped ones too, and those that have been through `Path`, which drops a slash."""
    has_login = re.match(r"[^/\\:@]{2,}:.*@", text, re.DOTALL)
    return bool(_SCHEME.match(text.strip()) or has_login) and not os.path.lexists(text)


def shown(path: object) -> str:
    """What a message may say of a path that could be a URL."""
    return public_name(str(path)) if looks_like_url(str(path)) else str(path)


def public_name(url: str) -> str:
    scheme, rest = _split_scheme(url)
    login, _, rest = rest.rpartition("@")
    host = _HOST.match(rest)
    # If the URL reads well without a login too, the @ may be inside a token, and so the "host".
    if not host or (_HOST.match(login) and re.search("[/?#]", login)):
        return scheme + HIDDEN
    path, _, query = rest[host.end() :].partition("#")[0].partition("?")
    segments = (x if _PLAIN_SEGMENT.fullmatch(x) else HIDDEN for x in path.split("/"))
    parameters = "&".join(filter(_PLAIN_PARAMETER.fullmatch, query.split("&")))
    return scheme + host[0] + "/".join(segments) + (parameters and f"?{parameters}")


def fingerprint(url: str) -> str:
    """Tells URLs apart, but not by their passwords or tokens, which may be renewed.

    It is slow to work out, in case a secret is left in it under a name that we do not know.
    """
    scheme, rest = _split_scheme(url)
    kept = _CREDENTIAL.sub("", re.sub(r"^[^/]*@", "", rest))
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(scheme + kept), b"frcnn", 100_000).hex()


def _split_scheme(url: str) -> tuple[str, str]:
    url = url.strip()
    scheme = _SCHEME.match(url)
    return (scheme[0], url[scheme.end() :]) if scheme else ("", url)
