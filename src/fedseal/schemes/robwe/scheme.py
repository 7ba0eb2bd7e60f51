"""RobWE as the drivers see it."""

from fedseal.errors import FedsealError
from fedseal.federation.client_half import ClientHalf
from fedseal.federation.scheme import ClientInputs, Scheme, ServerInputs
from fedseal.federation.server_half import ServerHalf
from fedseal.registry.keys import Key, Secrets
from fedseal.schemes.robwe import enrolment
from fedseal.schemes.robwe.client_half import RobWEClientHalf
from fedseal.schemes.robwe.server_half import RobWEServerHalf
from fedseal.schemes.robwe.settings import PAPER, RobWESettings
from fedseal.watermarks.weight_mark import WeightMark


class RobWE(Scheme[RobWESettings]):
    """Each client marks its private head, and embeds its slice of the server's mark in the body."""

    name = section = "robwe"
    settings_type, paper = RobWESettings, PAPER
    private_settings = ("bits", "layers", "refit")
    private_part, weighting, adversary = "head", "uniform", "tampers"

    def server_key(self, inputs: ServerInputs[RobWESettings], stored: Key | None) -> Key:
        if stored and stored.common:
            first, body = stored.common.slice(0), inputs.layout.trained_in("body")
            if first.fits(body) and inputs.settings.slice_bits in (None, first.length):
                return stored
        enrolment.require_room_in_head(inputs.layout, inputs.settings)
        secret, research = inputs.secrets.recall(None)
        return enrolment.server_key(
            secret, inputs.layout, inputs.clients, inputs.settings, research
        )

    def slice_for(self, server: Key, client: int) -> WeightMark:
        assert server.common
        return server.common.slice(client)

    def client_key(
        self, inputs: ClientInputs[RobWESettings], secrets: Secrets, stored: Key | None
    ) -> Key:
        invitation, layout = inputs.invitation, inputs.layout
        if not invitation.slice or not invitation.slice.fits(layout.trained_in("body")):
            raise FedsealError("The invitation is for another model or head. Use the server's.")
        if stored and stored.mark and stored.slice == invitation.slice:
            is_as_asked = inputs.settings.bits in (None, stored.mark.length)
            if is_as_asked and stored.mark.fits(layout.trained_in("head")):
                return stored
        secret, research = secrets.recall(invitation.client)
        return enrolment.client_key(secret, invitation, layout, inputs.settings, research)

    def server_half(
        self, inputs: ServerInputs[RobWESettings], key: Key | None, issued: list[Key]
    ) -> ServerHalf:
        assert key and key.common
        return RobWEServerHalf(inputs.body(), inputs.rules(), key.common, inputs.settings)

    def client_half(self, inputs: ClientInputs[RobWESettings], key: Key | None) -> ClientHalf:
        assert key and key.slice
        false_bits = inputs.tamper(key.slice.bits()) if inputs.tamper else None
        return RobWEClientHalf(
            key, inputs.head, inputs.epochs, inputs.head_epochs, inputs.settings, false_bits
        )
