# Generated from _async/access.py by scripts/python-generate.sh. Do not edit.
"""A client's calls on tokens and secrets."""

from collections.abc import Sequence

from sandtree import _proto as pb
from sandtree._proto import rpc
from sandtree._wire import decode, duration, enum_name, strings
from sandtree.errors import InvalidArgumentError
from sandtree.types import Caller, NewToken, Role, Secret, Token

from .connection import Connection


class AccessCalls:
    _connection: Connection

    def caller(self) -> Caller:
        """Who the daemon takes this client for."""
        return decode(Caller, self._connection.call(rpc.GET_CALLER, pb.GetCallerRequest()))

    def create_token(
        self,
        role: Role | str = Role.USER,
        *,
        tenant: str | None = None,
        sandbox_id: str | None = None,
        description: str | None = None,
        lifetime: float | None = None,
    ) -> NewToken:
        """A token with no more rights and no longer a life than this client's. Only this result has its secret.

        It is for the tenant that the client acts in, unless an admin names another, which is made if it is new.
        """
        request = pb.CreateTokenRequest(
            tenant=tenant,
            role=enum_name(pb.Role.DESCRIPTOR, role, "role"),
            sandbox_id=sandbox_id,
            description=description,
            ttl=duration(lifetime),
        )
        # A repeat would make a second token.
        response = self._connection.call_once(rpc.CREATE_TOKEN, request)
        return decode(NewToken, response.token, secret=response.secret)

    def tokens(self, *, tenant: str | None = None) -> list[Token]:
        """The valid ones that this client manages, or those of one tenant."""
        request = pb.ListTokensRequest(tenant=tenant)
        found = self._connection.pages(rpc.LIST_TOKENS, request, lambda page: page.tokens)
        return [decode(Token, token) for token in found]

    def revoke_token(self, token: Token | str, *, missing_ok: bool = False) -> None:
        """Takes a token or its id. The tokens that it made go too, and the open calls of all of them end."""
        request = pb.RevokeTokenRequest(token_id=token.id if isinstance(token, Token) else token)
        self._connection.delete(rpc.REVOKE_TOKEN, request, missing_ok=missing_ok)

    def put_secret(self, name: str, value: str, *, hosts: Sequence[str], header: str = "authorization") -> Secret:
        """Creates or replaces a secret: a header's whole value, such as "Bearer abc123".

        The daemon sets it in HTTPS requests to `hosts` from sandboxes that name it in `secrets`. No guest holds it.
        """
        try:
            value.encode()
        except UnicodeEncodeError:
            # That error holds the value, which must reach no log.
            raise InvalidArgumentError("the secret's value is not valid text") from None
        secret = pb.Secret(name=name, hosts=strings(hosts, "hosts"), header=header)
        response = self._connection.call(rpc.PUT_SECRET, pb.PutSecretRequest(secret=secret, value=value))
        return decode(Secret, response.secret)

    def secrets(self) -> list[Secret]:
        found = self._connection.pages(rpc.LIST_SECRETS, pb.ListSecretsRequest(), lambda page: page.secrets)
        return [decode(Secret, secret) for secret in found]

    def delete_secret(self, name: str, *, missing_ok: bool = False) -> None:
        """Sandboxes that name it go on without it."""
        self._connection.delete(rpc.DELETE_SECRET, pb.DeleteSecretRequest(name=name), missing_ok=missing_ok)
