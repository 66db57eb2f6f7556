<!DOCTYPE node PUBLIC "-//freedesktop//DTD D-BUS Object Introspection 1.0//EN"
 "http://www.freedesktop.org/standards/dbus/1.0/introspect.dtd">
<node>
  <interface name="org.synce.Manager1">
    <!-- In the order of their numbers. -->
    <method name="GetAllDevices">
      <arg name="devices" type="ao" direction="out" />
    </method>
    <!-- The Device1 properties of every device. -->
    <method name="ListDevices">
      <annotation name="org.qtproject.QtDBus.QtTypeName.Out0" value="QList&lt;QVariantMap&gt;" />
      <arg name="devices" type="aa{sv}" direction="out" />
    </method>
    <!-- What GetUsage gives, for every device. -->
    <method name="ListUsage">
      <annotation name="org.qtproject.QtDBus.QtTypeName.Out0" value="QMap&lt;QDBusObjectPath,QVariantMap&gt;" />
      <arg name="usage" type="a{oa{sv}}" direction="out" />
    </method>
    <!-- Keep Usage1 current until Unsubscribe, or until the caller leaves the bus. Waits up to 2 s for the first readings. -->
    <method name="Subscribe" />
    <!-- As Subscribe, for one Kind of device. -->
    <method name="SubscribeTo">
      <arg name="kind" type="s" direction="in" />
    </method>
    <!-- End all of this connection's subscriptions. -->
    <method name="Unsubscribe" />
    <!-- By path, dev0, 0, id, name, model or part of a name. -->
    <method name="FindDevice">
      <arg name="query" type="s" direction="in" />
      <arg name="device" type="o" direction="out" />
    </method>
    <!-- Probe the OpenCL drivers again; waits up to 4 s, then slow ones are Pending. -->
    <method name="Refresh" />
    <!-- Hold count of the candidates (none named: the best accelerators, all of one type; count 0: all that are free) until every copy of the descriptor is closed. Options: Kind (s), Type (s), Among (as: ids of the accelerators that may be given), Wait (b: false fails with Reserved), Timeout (d: seconds to wait, then Reserved), Inherited (as: ids that the caller's parent holds for it; it overtakes those who wait for them), Tag (s), Idle (b: pass over a card that someone is computing on or that cannot be read; true unless the very devices are named), MinFreeMemory (t, bytes), TimeLimit (d, seconds: sets the holder's Until), Independent (b: this connection's other holds do not wait for this one), Resume (b: take up the place that this Tag had before the daemon restarted, whatever the other arguments; InvalidInput if no place was kept), HolderInError (b: the error Reserved has the Holder and Pids as a second argument). -->
    <method name="Reserve">
      <annotation name="org.qtproject.QtDBus.QtTypeName.In3" value="QVariantMap" />
      <annotation name="org.gtk.GDBus.C.UnixFD" value="true" />
      <arg name="candidates" type="ao" direction="in" />
      <arg name="count" type="u" direction="in" />
      <arg name="why" type="s" direction="in" />
      <arg name="options" type="a{sv}" direction="in" />
      <arg name="hold" type="h" direction="out" />
      <arg name="devices" type="ao" direction="out" />
    </method>
    <!-- As Reserve, but held for the caller's user, with no descriptor, for that long. -->
    <method name="ReserveFor">
      <annotation name="org.qtproject.QtDBus.QtTypeName.In4" value="QVariantMap" />
      <arg name="candidates" type="ao" direction="in" />
      <arg name="count" type="u" direction="in" />
      <arg name="why" type="s" direction="in" />
      <arg name="seconds" type="d" direction="in" />
      <arg name="options" type="a{sv}" direction="in" />
      <arg name="devices" type="ao" direction="out" />
    </method>
    <!-- End the holds on these devices, named as for FindDevice; with none named, the user's holds from ReserveFor. Options: Force (b: another user's; for administrators). -->
    <method name="Release">
      <annotation name="org.qtproject.QtDBus.QtTypeName.In1" value="QVariantMap" />
      <arg name="devices" type="as" direction="in" />
      <arg name="options" type="a{sv}" direction="in" />
      <arg name="ids" type="as" direction="out" />
    </method>
    <!-- For a holder between two pieces of work: whether to release and queue again. -->
    <method name="ShouldRelease">
      <arg name="id" type="s" direction="in" />
      <arg name="wanted" type="b" direction="out" />
    </method>
    <!-- In order: Place (u), User (s), Uid (u), Pid (u), Why (s), Since (d), Count (u), Devices (ao), MinFreeMemoryBytes (t), Behind (as, users), Reason (s), Pids (au, the processes that Reason names), Reading (b: a card is still to be read). Options: Tag (s: only this connection's request with that Tag). -->
    <method name="ListQueue">
      <annotation name="org.qtproject.QtDBus.QtTypeName.In0" value="QVariantMap" />
      <annotation name="org.qtproject.QtDBus.QtTypeName.Out0" value="QList&lt;QVariantMap&gt;" />
      <arg name="options" type="a{sv}" direction="in" />
      <arg name="waiters" type="aa{sv}" direction="out" />
    </method>
    <!-- For administrators. Grant it to nobody until Undrain, even after a reboot. -->
    <method name="Drain">
      <arg name="device" type="s" direction="in" />
      <arg name="why" type="s" direction="in" />
    </method>
    <!-- For administrators. -->
    <method name="Undrain">
      <arg name="device" type="s" direction="in" />
      <arg name="was_drained" type="b" direction="out" />
    </method>
    <!-- Up to 2000 rows, newest first: number, time, event, device id, name, user, uid, pid, why, reason, seconds. Options: Since (d), Until (d), User (s), Device (s, id), Type (s), Before (t, a row's number), After (t: oldest first, leaving out the rows at Since itself up to this number). -->
    <method name="ListHistory">
      <annotation name="org.qtproject.QtDBus.QtTypeName.In0" value="QVariantMap" />
      <annotation name="org.qtproject.QtDBus.QtTypeName.Out0" value="QList&lt;std::tuple&lt;qulonglong,double,QString,QString,QString,QString,uint,uint,QString,QString,double&gt;&gt;" />
      <arg name="options" type="a{sv}" direction="in" />
      <arg name="rows" type="a(tdssssuussd)" direction="out" />
    </method>
    <!-- Device time by user and type, device or type: Key (s), Name (s), Type (s), Holds (t), Seconds (d), SampledPercent (d) and, unless that is 0, BusySeconds (d) and UnreservedSeconds (d). Options: Since, Until, User, Device, Type. -->
    <method name="SumHistory">
      <annotation name="org.qtproject.QtDBus.QtTypeName.In1" value="QVariantMap" />
      <annotation name="org.qtproject.QtDBus.QtTypeName.Out0" value="QList&lt;QVariantMap&gt;" />
      <arg name="by" type="s" direction="in" />
      <arg name="options" type="a{sv}" direction="in" />
      <arg name="totals" type="aa{sv}" direction="out" />
    </method>
    <!-- Fail this connection's waiting Reserve calls with that Tag. -->
    <method name="CancelReserve">
      <arg name="tag" type="s" direction="in" />
    </method>
    <!-- Fail the queued requests of that process. Another user's needs an administrator. -->
    <method name="CancelWaiter">
      <arg name="pid" type="u" direction="in" />
    </method>
    <!-- For each polkit action, whether the caller has it without a prompt. -->
    <method name="GetRights">
      <annotation name="org.qtproject.QtDBus.QtTypeName.Out0" value="QMap&lt;QString,bool&gt;" />
      <arg name="actions" type="a{sb}" direction="out" />
    </method>
    <!-- For root. The keys of a link in the config file, in CamelCase. -->
    <method name="AddLink">
      <annotation name="org.qtproject.QtDBus.QtTypeName.In0" value="QVariantMap" />
      <arg name="link" type="a{sv}" direction="in" />
    </method>
    <!-- For root. An unknown name is no error. -->
    <method name="RemoveLink">
      <arg name="name" type="s" direction="in" />
    </method>
    <signal name="DeviceAdded">
      <arg name="device" type="o" />
    </signal>
    <signal name="DeviceRemoved">
      <arg name="device" type="o" />
    </signal>
    <signal name="QueueChanged" />
    <property name="Version" type="s" access="read" />
    <!-- What has failed: Kind, Source, Message, Code. -->
    <property name="Problems" type="aa{sv}" access="read">
      <annotation name="org.qtproject.QtDBus.QtTypeName" value="QList&lt;QVariantMap&gt;" />
    </property>
    <!-- Drivers still being probed. -->
    <property name="Pending" type="as" access="read" />
    <property name="Links" type="aa{sv}" access="read">
      <annotation name="org.qtproject.QtDBus.QtTypeName" value="QList&lt;QVariantMap&gt;" />
    </property>
  </interface>
</node>
