<?xml version="1.0" encoding="UTF-8"?>
<!-- For the nodes and the player on Fast DDS 3 (Kilted): fastdds.xml, plus writer timing. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <!-- One image exceeds the default 512 kB, and overwrites earlier messages. -->
    <transport_descriptor>
      <transport_id>large_image_shm</transport_id>
      <type>SHM</type>
      <segment_size>33554432</segment_size>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="hrldet" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>large_image_shm</transport_id>
      </userTransports>
    </rtps>
  </participant>
  <data_writer profile_name="hrldet_writer" is_default_profile="true">
    <!-- A lost fragment is sent again after 100 ms, not after 3 s. -->
    <times>
      <heartbeat_period>
        <sec>0</sec>
        <nanosec>100000000</nanosec>
      </heartbeat_period>
    </times>
  </data_writer>
</profiles>
