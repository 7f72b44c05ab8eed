"""A client's calls on tenants. All but `tenant` need an admin."""

from sandtree import _proto as pb
from sandtree._proto import rpc
from sandtree._wire import decode, encode
from sandtree.types import Quota, Tenant

from .connection import Connection


class TenantCalls:
    _connection: Connection

    async def tenant(self) -> Tenant:
        """The one that this client acts in."""
        return decode(Tenant, (await self._connection.call(rpc.GET_TENANT, pb.GetTenantRequest())).tenant)

    async def tenants(self) -> list[Tenant]:
        found = await self._connection.pages(rpc.LIST_TENANTS, pb.ListTenantsRequest(), lambda page: page.tenants)
        return [decode(Tenant, tenant) for tenant in found]

    async def create_tenant(self, name: str, quota: Quota | None = None) -> Tenant:
        """What `quota` leaves unset is as the daemon's configuration file says."""
        request = pb.CreateTenantRequest(name=name, quota=encode(pb.Quota, quota or Quota()))
        return decode(Tenant, (await self._connection.call_once(rpc.CREATE_TENANT, request)).tenant)

    async def update_tenant(self, name: str, quota: Quota | None = None, *, reset: bool = False) -> Tenant:
        """What `quota` leaves unset stays as it is, or with `reset` returns to the configuration file's value."""
        request = pb.UpdateTenantRequest(name=name, quota=encode(pb.Quota, quota or Quota()), reset=reset)
        return decode(Tenant, (await self._connection.call(rpc.UPDATE_TENANT, request)).tenant)

    async def delete_tenant(self, name: str) -> None:
        """Ends the tenant's calls, and erases all that it has stored. After a failure, call it again."""
        # A repeat could erase a new tenant of the same name.
        await self._connection.call_once(rpc.DELETE_TENANT, pb.DeleteTenantRequest(name=name))
