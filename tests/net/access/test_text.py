"""Swarm keys and invitations, as people save and paste them."""

import hashlib
import hmac
import string
from pathlib import Path

import pytest

from p2pavg.net.access.key import Key, Use
from p2pavg.net.access.text import (
    check_guest_name,
    find_slip,
    generate_swarm_key,
    read_key,
    read_secret,
    stretch,
    write_invitation,
)

FIXTURES = Path(__file__).parents[2] / "fixtures"
SWARM_KEY = (FIXTURES / "swarm-v1.key").read_text().strip()
INVITATION = (FIXTURES / "invitation-v1.txt").read_text().strip().split("/key/")[1]
STRETCHED = bytes.fromhex("8d824eceaeb9589fcf7c65113125b5b79b6e2f6b7e6b5689d9378c428b10a188")


def hkdf(secret, info):
    return hmac.digest(hmac.digest(bytes(32), secret, hashlib.sha256), info + b"\1", hashlib.sha256)


def test_a_swarm_key_of_version_1_gives_the_keys_that_the_manual_says():
    assert stretch(SWARM_KEY) == STRETCHED
    key = read_key(SWARM_KEY)
    assert (key.psk, key.seed) == (hkdf(STRETCHED, b"p2pavg pre-shared key 1"), hkdf(STRETCHED, b"p2pavg owners 1"))


def test_an_invitation_of_version_1_opens_and_has_no_secret_of_the_owners():
    owner, guest = read_key(SWARM_KEY), read_key((FIXTURES / "invitation-v1.txt").read_bytes())
    assert (guest.guest, guest.grant.expires, guest.is_of_swarm(owner)) == ("Zoë", 4102444800, True)
    assert owner.verifies(guest.sign(Use.RECORD, 1), Use.RECORD, 1)
    assert write_invitation(owner.invite("Zoë", 4102444800, bytes(range(32)))) == INVITATION
    assert not {STRETCHED, owner.seed, owner.page_token} & {guest.psk, guest.seed, guest.owners, guest.page_token}


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    "form",
    [
        "{}",
        "  {} \r\n\r\n",
        '"{}"\n',
        "P2PAVG_SWARM_KEY={}\n",
        "# clé\r\nexport P2PAVG_SWARM_KEY='{}'  # ours",
        "P2PAVG_INITIAL_PEERS=seed:7000/key/{0}\nP2PAVG_SWARM_KEY={0}",
    ],
)
def test_a_key_or_an_invitation_among_other_text_is_that_key(form, encoding):
    for secret in (SWARM_KEY, INVITATION):
        text = form.format(secret)
        assert read_secret(text.encode(encoding) if encoding else "\ufeff" + text) == secret


def test_two_keys_are_an_error_that_shows_neither_and_one_in_a_comment_never_wins():
    assert read_secret(f"# old: {generate_swarm_key()}\n{SWARM_KEY}") == SWARM_KEY
    with pytest.raises(ValueError, match="a key in a comment, and other text"):
        read_key(f"# leaked: {SWARM_KEY}\nour new secret")
    with pytest.raises(ValueError, match=r"^the swarm key's text has 2 different keys or invitations; leave only one"):
        read_key(f"{generate_swarm_key()}\n{SWARM_KEY}")


def test_quotes_and_stray_bytes_are_part_of_any_other_secret_but_line_endings_are_not():
    secrets = ["word", '"word"', b"\xff\xfeodd", b"\xff\xfeode", b"\x80\x81", b"\x80\x82", SWARM_KEY + "0"]
    assert len({SWARM_KEY, *map(read_secret, secrets)}) == 1 + len(secrets)
    assert read_secret("one\r\ntwo\r\n".encode("utf-16")) == read_secret("one\ntwo")


def test_an_empty_swarm_key_or_a_path_is_refused():
    with pytest.raises(ValueError, match="empty"):
        read_key("\ufeff\r\n")
    for template in ("# paste the key here", '# ours\r\n\r\nexport P2PAVG_SWARM_KEY=""'):
        with pytest.raises(ValueError, match="only comments or the variable's name"):
            read_key(template)
    with pytest.raises(TypeError, match="the key itself"):
        read_key(FIXTURES / "swarm-v1.key")


def test_generated_swarm_keys_differ_and_have_the_form_of_the_fixture():
    one, other = generate_swarm_key(), generate_swarm_key()
    assert one != other
    assert (one[:15], len(one)) == (SWARM_KEY[:15], len(SWARM_KEY))


def test_only_a_likely_slip_is_pointed_out():
    slips = {"P2PAVG_SWARM_KEY=5e5e": "variable", "5e5e\n  # ours": "comment", SWARM_KEY[:-1]: "cut short"}
    assert all(words in find_slip(secret) for secret, words in slips.items())
    assert not any(map(find_slip, (SWARM_KEY, INVITATION, "#5e5e", "a # b", "c2VjcmV0==", "one\ntwo")))


def test_an_invitation_that_is_cut_anywhere_says_so():
    for end in range(len("p2pavg-invite-"), len(INVITATION)):
        with pytest.raises(ValueError, match="cut short"):
            read_key(INVITATION[:end])


def test_an_invitation_that_is_altered_anywhere_says_so():
    """The first characters are the name's length, so they can make it look short."""
    start, letters = len("p2pavg-invite-1-"), string.ascii_letters
    for at in range(start - 2, len(INVITATION)):
        other = letters[(letters.find(INVITATION[at]) + 1) % len(letters)]
        with pytest.raises(ValueError, match="altered|cut short" if at in (start, start + 1) else "altered"):
            read_key(INVITATION[:at] + other + INVITATION[at + 1 :])
    with pytest.raises(ValueError, match="altered"):
        read_key(INVITATION + "AAAA")


def test_the_longest_name_fits_and_others_are_refused():
    name = check_guest_name("\U00020000" * 48)
    assert read_key(write_invitation(Key.of_owner(STRETCHED).invite(name, 0, bytes(32)))).guest == name
    for bad in ("", "a" * 49, " a", "a\n", "a\x1b[2Jb", "(others)", "a:1", "a/b", SWARM_KEY[:40]):
        with pytest.raises(ValueError, match="a guest's name"):
            check_guest_name(bad)


@pytest.mark.parametrize("text", ["p2pavg-swarm-1-", "p2pavg-swarm-1-...", SWARM_KEY[:23]])
def test_the_mere_beginning_of_a_key_is_refused(text):
    with pytest.raises(ValueError, match="could be guessed"):
        read_key(text)
