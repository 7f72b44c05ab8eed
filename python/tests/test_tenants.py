"""Tokens, tenants, network policies and the records of a real daemon."""

import dataclasses
from datetime import UTC, datetime, timedelta

import pytest

import sandtree
from sandtree import AsyncClient, AuditOutcome, Client, EventKind, Limits, NetworkMode, NetworkPolicy, Quota, Role


def test_a_token_has_its_tenant_and_role_until_it_is_revoked(client, box, unique):
    made = client.create_token("viewer", tenant=unique, description="a test", lifetime=3600)
    [listed] = client.tokens(tenant=unique)
    assert (listed.id, listed.role, listed.description) == (made.id, Role.VIEWER, "a test") and listed.expire_time
    with Client(client.url, made.secret) as viewer:
        caller = viewer.caller()
        assert (caller.tenant, caller.role, caller.subject) == (unique, Role.VIEWER, made.id)
        with pytest.raises(sandtree.NotFoundError):
            viewer.sandbox(box.id).info()
        with pytest.raises(sandtree.PermissionDeniedError):
            viewer.create()
        [refused] = viewer.audit(outcomes=["refused"], subject=made.id, since=datetime.now(UTC) - timedelta(1))
        assert (refused.action, refused.outcome) == ("CreateSandbox", AuditOutcome.REFUSED)
        client.revoke_token(made)
        with pytest.raises(sandtree.AuthenticationError):
            viewer.caller()
    with pytest.raises(sandtree.NotFoundError):
        client.revoke_token(made.id)


def test_a_tenant_exists_only_from_its_creation_to_its_deletion_and_its_quota_changes_at_once(client, unique):
    with client.as_tenant(unique) as tenant:
        with pytest.raises(sandtree.TenantNotFoundError, match=unique):
            tenant.delete_secret("key", missing_ok=True)
        made = client.create_tenant(unique, Quota(sandboxes=0, network="a.test:443"))
        assert made == tenant.tenant() and made in client.tenants() and made.quota.memory_mib is None
        with pytest.raises(sandtree.QuotaExceededError):
            tenant.create()
        changed = client.update_tenant(unique, Quota(sandboxes=1)).quota
        assert (changed.sandboxes, changed.network) == (1, "a.test:443")
        size = tenant.create().info().size
        assert tenant.usage()[0].reserved_bytes == size.disk_mib << 20
        assert unique in {each.tenant for each in client.disk_usage().tenants}
        assert client.update_tenant(unique, reset=True).quota.sandboxes is None
        client.delete_tenant(unique)
        with pytest.raises(sandtree.TenantNotFoundError):
            tenant.sandboxes()


def test_a_token_for_one_sandbox_works_there_alone(client, box):
    made = client.create_token(sandbox_id=box.id)
    with Client(client.url, made.secret) as narrow:
        assert narrow.sandbox(box.id).files.exists(".")
        with pytest.raises(sandtree.PermissionDeniedError):
            narrow.create()
    client.revoke_token(made)


def test_an_update_of_the_secrets_or_the_rules_keeps_what_another_client_did_to_the_other(client, unique, monkeypatch):
    client.create_tenant(unique)
    with Client(tenant=unique) as tenant:
        tenant.put_secret("key", "Bearer hidden", hosts=["api.test"])
        with tenant.create(network=["api.test"], secrets=["key"]) as box, monkeypatch.context() as patch:
            # As if the other client's changes came between this one's read and its write.
            stale, other = box.info(), tenant.sandbox(box.id)
            patch.setattr(box, "info", lambda: stale)
            other.update(network="none")
            assert box.update(secrets=["key"]).network == NetworkPolicy(secrets=["key"])
            other.update(secrets=[])
            assert box.update(network=["api.test"]).network.secrets == []
            whole = NetworkPolicy(secrets=["key"])
            assert box.update(network=whole).network == whole


async def test_a_tenants_sandbox_keeps_its_policy_through_a_rollback_and_is_on_record(client, unique):
    client.create_tenant(unique)
    async with AsyncClient(tenant=unique) as tenant, tenant.events() as events:
        secret = await tenant.put_secret("key", "Bearer hidden", hosts=["api.test"])
        assert await tenant.secrets() == [secret] and secret.header == "authorization"
        limits = Limits(processes=64, network_bytes_per_second=1 << 20)
        async with tenant.create(network=["api.test:443"], secrets=["key"], limits=limits, max_wait=60) as box:
            info = await box.info()
            assert (info.tenant, info.limits) == (unique, limits)
            assert info.network == NetworkPolicy(mode=NetworkMode.ALLOW_LIST, allow=["api.test:443"], secrets=["key"])
            before = await box.snapshot(temporary=True)
            assert (await box.update(network=["*.test"])).network.secrets == ["key"]
            await tenant.delete_secret("key")
            assert (await box.update(network=["b.test"])).network.secrets == ["key"]
            assert (await box.update(secrets=[])).network.allow == ["b.test"]
            with pytest.raises(sandtree.InvalidArgumentError):
                await box.update(network=["no host"])
            await box.update(network="none")
            back = await box.rollback(before)
            assert back.network == NetworkPolicy() and not back.side_effects

            [stats], [usage] = await tenant.stats(), await tenant.usage()
            assert (stats.sandbox_id, stats.memory_limit_bytes) == (box.id, info.size.memory_mib << 20)
            assert stats.time > info.create_time and (usage.tenant, usage.sandboxes.used) == (unique, 1)
            assert client.stats(sandbox_id=box.id, all_tenants=True)[0].tenant == unique

        kinds = [(await anext(events)).kind]
        while kinds[-1] is not EventKind.SANDBOX_DELETED:
            kinds.append((await anext(events)).kind)
        assert kinds[0] is EventKind.SANDBOX_CREATED and EventKind.SANDBOX_ROLLED_BACK in kinds
        log = await tenant.audit()
        assert {"PutSecret", "RollbackSandbox"} <= {entry.action for entry in log} and "hidden" not in repr(log)


@pytest.mark.full
def test_a_template_is_its_tenants_until_it_is_shared(client, unique):
    own = dataclasses.replace(client.template("base"), name=unique, shared=False, warm_pool=0)
    client.create_tenant(unique)
    with client.as_tenant(unique) as other:
        assert client.put_template(own).tenant == client.caller().tenant
        try:
            with pytest.raises(sandtree.NotFoundError):
                other.template(unique)
            client.put_template(dataclasses.replace(own, shared=True, warm_pool=1))
            assert other.template(unique).warm_pool == 1
            with other.create(unique) as box:
                assert box.run(["true"]).ok
        finally:
            client.delete_template(unique)
